#!/usr/bin/env python3
"""Runs one token through a layer: the first of a checkpoint if one is named, or else one of constant weights."""

import sys

import numpy as np

import hostmoe

if len(sys.argv) > 1:
    checkpoint = hostmoe.Checkpoint(sys.argv[1])
    experts = checkpoint.experts(min(checkpoint.layers, default=0))
else:
    first = np.full((4, 32, 64), 1 / 64, np.float32)  # [experts, intermediate, hidden]
    experts = hostmoe.Experts(gate=first, up=first, down=first.reshape(4, 64, 32))

with hostmoe.Backend() as backend:
    layer = backend.load(experts)
    hidden_states = np.ones((1, layer.hidden_size), np.float32)
    output = layer.forward(hidden_states, np.array([[0, 1]]), np.array([[0.75, 0.25]], np.float32))
print(f"output[0, 0] = {output[0, 0]:.6f}")
