format: 1
description: >
  Maia 200 chips prefill in FP8, and Maia 300 chips in another rack decode in MXFP4. One of those
  fails after ten seconds.
command: serve
model: llama-3.1-8b
count: 2000
input-tokens: 500:4000
output-tokens: 100:500
rate: 80
burstiness: 2
prefill: {replicas: 2, weights: fp8, activations: mxfp8}
decode: {replicas: 2, first-chip: 48, system: maia300, profile: decode, weights: mxfp4}
kv: fp8
fault: [chip-down=49@10s]
ttft: 500ms
tpot: 10ms
