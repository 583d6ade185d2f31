#!/usr/bin/env python3
"""Prints kernels/formats/codebooks.hpp, from the grids that the gguf package decodes with."""

import textwrap
from typing import Any

import numpy as np
from gguf import quants

HEADER = """\
// The codebooks of ggml's IQ formats, which Iwan Kawrakow designed. scripts/make_codebooks.py writes this file from the
// decoder in the gguf package (MIT licence, the ggml authors).
//
// An entry gives each of its 4 or 8 columns the rank of its value among the codebook's values, in a nibble: byte j has
// column j below and column j + 4 above. IQ1's ranks take two bits, in the order of their columns. The tables are not
// inline, so that a target exports none of them.
#pragma once

#include <cstdint>

namespace hostmoe::kernels {

// clang-format off"""

GRIDS: dict[str, Any] = {
    "Iq1": quants.IQ1_S,
    "Iq2Xxs": quants.IQ2_XXS,
    "Iq2Xs": quants.IQ2_XS,
    "Iq2S": quants.IQ2_S,
    "Iq3Xxs": quants.IQ3_XXS,
    "Iq3S": quants.IQ3_S,
}


def entries(kind: Any) -> list[int]:
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    places = [2 * column if kind is quants.IQ1_S else column % 4 * 8 + column // 4 * 4 for column in range(8)]
    return [sum(int(rank) << places[column] for column, rank in enumerate(row)) for row in ranks]


def main() -> None:
    print(HEADER)
    for name, kind in GRIDS.items():
        words = ", ".join(f"0x{entry:08x}" for entry in entries(kind))
        print(f"constexpr std::uint32_t k{name}Codebook[{kind.grid_shape[0]}] = {{")
        print(textwrap.indent(textwrap.fill(words + "};", 118), "  "))
    print("// clang-format on\n\n}  // namespace hostmoe::kernels")


if __name__ == "__main__":
    main()
