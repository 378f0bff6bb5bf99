//! Any text is refused, or is a network whose order survives being saved.

use einfold::Order;

use crate::network::Network;

pub fn check(bytes: &[u8]) {
    let Ok(network) = Network::parse(&String::from_utf8_lossy(bytes)) else { return };
    let cap = [u64::MAX, 1, 16, 1 << 20][bytes.len() % 4];
    if let Ok(order) = network.einsum.clone().max_elements(cap).find_order(&network.shapes) {
        assert_eq!(order.ssa_path().len(), (network.inputs.len() - 1).max(1));
        assert_eq!(Order::from_json(&order.to_json()).unwrap(), order);
        assert_eq!(network.einsum.order(&order).find_order(&network.shapes).unwrap(), order);
        crate::order_file::describe(&order);
    }
}
