// The tile scheduler. A work item is one split-K part of one tile's sum, and any number of blocks take items in turn.

namespace scheduler {

DEVICE unsigned first_item() { return blockIdx.x; }
DEVICE unsigned item_stride() { return gridDim.x; }

// The steps along the sum that an item takes.
struct Steps { unsigned next, end; };

// Finds the corner of an item's tile, and returns the item's steps.
DEVICE Steps locate(const Arguments& p, unsigned item, Corner& tile) {
    unsigned part = locate_tile(p, item, tile), first = ONE_STEP ? 0 : part * p.scheduler.steps_each;
    // A tile that picks no matrix has only zeros to add.
    if (picks_nothing(tile)) return Steps{first, first + 1};
    return Steps{first, ONE_STEP ? 1 : min(first + p.scheduler.steps_each, p.scheduler.steps)};
}

// The corner of an item's tile. It is found again where it is needed, which spares the registers to keep it.
DEVICE Corner tile_of(const Arguments& p, unsigned item) {
    Corner tile;
    locate_tile(p, opaque(item), tile);
    return tile;
}

// Walks through all the steps of this block's items, for the copies that run ahead of the products.
struct Cursor {
    unsigned item;
    Steps steps;
    Corner tile;

    METHOD void begin(const Arguments& p) { steps = locate(p, item = first_item(), tile); }
    METHOD bool is_done(const Arguments& p) const { return item >= p.scheduler.items; }

    METHOD Corner corner(const Arguments& p) const {
        Corner corner = tile;
        locate_step(p, steps.next, corner);
        return corner;
    }

    METHOD void advance(const Arguments& p) {
        if (ONE_STEP || ++steps.next == steps.end) steps = locate(p, item += item_stride(), tile);
    }
};

}
