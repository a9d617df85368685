# The chip on which arXiv 2608.24664v1 ("the paper") took its measurements. Compare with those
# on this system. Tags are explained in maia200.yaml.

format: 1
name: maia200-paper
description: Maia 200 as its paper benchmarks it, 36 tiles at 2 GHz.
extends: maia200

chip:
  tiles_per_cluster:
    value: 9 tiles
    tag: P
    source: The paper's benchmarks use 36 tiles, in 4 clusters.

clock:
  compute:
    value: 2 GHz
    tag: P
    source: The clock of the paper's benchmarks, which gives 1,180 TFLOP/s of BF16.
