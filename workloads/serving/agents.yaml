format: 1
description: >
  How many agents one rack serves. Each begins with a long context, of which all share a part, and
  adds a tool's result to it in every turn.
command: plan
model: llama-3.1-70b
input-tokens: 16000:32000
prefix-tokens: 8000
output-tokens: 200:600
turns: 6:10
turn-tokens: 500:2500
pause: 1s:5s
chips: 48
ttft: 4s
tpot: 25ms
formats: fp8
layout: [tp=1, tp=2, tp=4]
max-batch: 512
chunk-tokens: 2048
tightenings: 0
