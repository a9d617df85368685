format: 1
description: Many short sequences, with a decode attention that suits them.
command: estimate
model: llama-3.2-1b
batch: 128
context: 256
replace: head_per_tile.py
