format: 1
description: >
  The Qwen 2.5 7B case of the Maia 200 paper, which reports 2,434 tokens/s. One sequence cannot
  pass 464 at 7 TB/s, so try --arg batch=8 and more.
command: estimate
model: qwen2.5-7b
system: maia200-paper
phase: decode
batch: 1
context: 16384
