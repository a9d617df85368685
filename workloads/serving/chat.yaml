format: 1
description: >
  How much chat one rack serves. Prompts of a few thousand tokens, and answers of a few hundred.
command: plan
model: llama-3.1-70b
input-tokens: 1000:3000
output-tokens: 200:600
chips: 48
ttft: 2s
tpot: 25ms
formats: fp8
layout: [tp=1, tp=2, tp=4]
max-batch: 512
chunk-tokens: 2048
tightenings: 0
