format: 1
description: >
  One rack prefills a prompt, and sends each layer's KV to a wider pool in the next rack while the
  later layers compute. The trace's messages.arrow shows when each part left.
command: estimate
model: llama-3.1-8b
phase: prefill
context: 8192
prefill: {tp: 2}
decode: {tp: 4, first-chip: 48, profile: decode}
