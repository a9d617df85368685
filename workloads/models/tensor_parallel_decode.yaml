format: 1
description: Llama 3.1 70B decodes 32 sequences on the four chips of a tray.
command: estimate
model: llama-3.1-70b
phase: decode
batch: 32
context: 2048
tp: 4
