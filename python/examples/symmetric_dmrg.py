"""Finds the ground state of a Heisenberg chain by two-site DMRG on block-sparse tensors that conserve the spin along z.

A charge is twice that spin. A site's tensor has the axes (left bond, spin, right bond), and the charge of its right
bond is the sum of the other two. The energy is checked against exact diagonalisation.
"""

import argparse
import itertools
from collections import defaultdict

import numpy as np

from einfold import BlockTensor, einsum

SPINS = (-1, 1)
# A bond has a section for each charge, whose extent is the number of states with it.
Bond = dict[int, int]


def hamiltonian() -> BlockTensor:
    """One site of the matrix product operator, with the axes (left, right, new spin, old spin)."""
    one, up, z = np.eye(2), np.array([[0.0, 0.0], [1.0, 0.0]]), np.diag([-0.5, 0.5])
    site = np.zeros((5, 5, 2, 2))
    site[0, :4] = one, up, up.T, z
    site[1:, 4] = up.T / 2, up / 2, z, one
    return BlockTensor.from_dense(site, [[1] * 5] * 2 + [[1, 1]] * 2)


def lowest(theta: BlockTensor, left: BlockTensor, site: BlockTensor, right: BlockTensor) -> tuple[float, BlockTensor]:
    """The lowest energy of two sites between their environments, and its state, by a few steps of Lanczos."""
    basis, matrix = [theta / theta.norm()], np.zeros((12, 12))
    for step in range(len(matrix)):
        vector = einsum("bstc,awb,wxSs,xyTt,dyc->aSTd", basis[-1], left, site, site, right)
        # A second pass removes what rounding left of the basis in a vector that has become small.
        for row, other in [*enumerate(basis)] * 2:
            overlap = other.dot(vector)
            matrix[step, row] += overlap
            vector = vector - overlap * other
        if vector.norm() < 1e-9 or len(basis) == len(matrix):
            break
        basis.append(vector / vector.norm())
    energies, states = np.linalg.eigh(matrix[: len(basis), : len(basis)])
    terms = [weight * vector for weight, vector in zip(states[:, 0], basis, strict=True)]
    return energies[0], sum(terms[1:], terms[0])


def split(theta: BlockTensor, outer: list[Bond], most: int, moves_right: bool) -> tuple[BlockTensor, Bond, BlockTensor]:
    """Two sites and the bond between them, by an SVD for each charge there. At most `most` states are kept."""
    sectors: dict[int, list[list[tuple[int, int, int]]]] = defaultdict(lambda: [[], []])
    for side, bond in enumerate(outer):
        for (section, (charge, extent)), spin in itertools.product(enumerate(bond.items()), range(2)):
            sectors[charge + SPINS[spin] * (1 - 2 * side)][side].append((section, spin, extent))
    factors, blocks = {}, theta.blocks
    for charge, (rows, columns) in sorted(sectors.items()):
        if rows and columns:
            parts = [
                [blocks.get((a, s, t, d), np.zeros((m, n))).reshape(m, n) for d, t, n in columns] for a, s, m in rows
            ]
            factors[charge] = np.linalg.svd(np.block(parts), full_matrices=False)
    least = max(1e-10, np.sort(np.concatenate([values for _, values, _ in factors.values()]))[-most:][0])
    bond = {charge: kept for charge, (_, values, _) in factors.items() if (kept := int(sum(values >= least)))}
    first, second = dict[tuple[int, ...], np.ndarray](), dict[tuple[int, ...], np.ndarray]()
    for section, (charge, kept) in enumerate(bond.items()):
        (u, values, v), (rows, columns) = factors[charge], sectors[charge]
        u, v = (u, values[:, None] * v) if moves_right else (u * values, v)
        for (a, s, extent), end in zip(rows, np.cumsum([row[2] for row in rows]), strict=True):
            first[a, s, section] = u[end - extent : end, None, :kept]
        for (d, t, extent), end in zip(columns, np.cumsum([column[2] for column in columns]), strict=True):
            second[section, t, d] = v[:kept, None, end - extent : end]
    (left, _, _, right), middle = theta.sections, list(bond.values())
    return BlockTensor([left, [1, 1], middle], first), bond, BlockTensor([middle, [1, 1], right], second)


def dmrg(sites: int, most: int, sweeps: int) -> float:
    """The energy after some sweeps from the state with alternating spins."""
    site, bonds = hamiltonian(), [{-(at % 2): 1} for at in range(sites + 1)]
    state = [BlockTensor([[1], [1, 1], [1]], {(0, at % 2, 0): np.ones((1, 1, 1))}) for at in range(sites)]
    ends = [BlockTensor([[1], [1] * 5, [1]], {(0, at, 0): np.ones((1, 1, 1))}) for at in (0, 4)]
    lefts, rights = {0: ends[0]}, {sites: ends[1]}

    def extend(at: int, moves_right: bool) -> None:
        if moves_right:
            lefts[at + 1] = einsum("awb,bsc,wxSs,aSd->dxc", lefts[at], state[at], site, state[at].conj())
        else:
            rights[at] = einsum("dxc,bsc,wxSs,aSd->awb", rights[at + 1], state[at], site, state[at].conj())

    for at in reversed(range(2, sites)):
        extend(at, False)
    there_and_back = [(at, True) for at in range(sites - 2)] + [(at, False) for at in range(sites - 2, 0, -1)]
    for sweep in range(sweeps):
        for at, moves_right in there_and_back:
            energy, theta = lowest(einsum("asb,btc->astc", *state[at : at + 2]), lefts[at], site, rights[at + 2])
            state[at], bonds[at + 1], state[at + 1] = split(theta, bonds[at : at + 3 : 2], most, moves_right)
            extend(at if moves_right else at + 1, moves_right)
        print(f"sweep {sweep}: energy {energy:.10f}, {max(sum(bond.values()) for bond in bonds)} states on a bond")
    return energy


def exact(sites: int) -> float:
    """The lowest eigenvalue among the states with half their spins up."""
    states = {bits: at for at, bits in enumerate(n for n in range(2**sites) if n.bit_count() == sites // 2)}
    matrix = np.zeros((len(states), len(states)))
    for (bits, at), pair in itertools.product(states.items(), (3 << left for left in range(sites - 1))):
        differs = (bits & pair).bit_count() == 1
        matrix[at, at] += -0.25 if differs else 0.25
        if differs:
            matrix[at, states[bits ^ pair]] = 0.5
    return float(np.linalg.eigvalsh(matrix)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=12, choices=range(4, 1000), metavar="N")
    parser.add_argument("--bond", type=int, default=64)
    parser.add_argument("--sweeps", type=int, default=4)
    args = parser.parse_args()
    energy = dmrg(args.sites, args.bond, args.sweeps)
    if args.sites > 14:
        print("the chain is too long to diagonalise")
        return
    print(f"exact:   energy {(expected := exact(args.sites)):.10f}")
    if abs(energy - expected) > 1e-8:
        raise SystemExit("the energies differ")


if __name__ == "__main__":
    main()
