format: 1
description: >
  DeepSeek-V3 decodes on a whole rack. Each chip attends to its own sequences and holds five or six
  of each layer's experts. Compare with --arg routing=uniform.
command: estimate
model: deepseek-v3
phase: decode
batch: 768
context: 2048
ep: 48
routing: skewed
