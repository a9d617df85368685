# Measurements of the real Maia 200, which `maiaray validate` repeats on maia200-paper.
#
# P is published in arXiv 2608.24664v1, and R reported in talks or the press. A row passes if its
# error is within `tolerance`, or `factor` either way; with neither it is only shown. `fitted` names
# the parameter that was set to match it. docs/reference/fidelity.md says how each is run.

bf16 peak:
  name: BF16 multiply, best share of peak
  measured: 99.69
  unit: "%"
  tag: P
  tolerance: 0.05
bf16 large:
  name: BF16 multiplies above 58 TFLOP, least share of peak
  relation: ">="
  measured: 90
  unit: "%"
  tag: P
  tolerance: 0.05
bf16 half bandwidth:
  name: BF16 multiply of 113.5 MiB, share of HBM
  measured: 50
  unit: "%"
  tag: P
  tolerance: 0.05
  fitted: control.launch
bf16 bandwidth:
  name: Memory-bound BF16 multiply, best share of HBM
  measured: 51.4
  unit: "%"
  tag: P
  tolerance: 0.05
  fitted: control.launch
fp8 peak:
  name: FP8 multiply, best share of peak
  measured: 96
  unit: "%"
  tag: P
  tolerance: 0.05
fp8 bandwidth:
  name: Memory-bound FP8 multiply, best share of HBM
  measured: 56
  unit: "%"
  tag: P
  tolerance: 0.05
gather latency:
  name: Small all-gather, share of the 4 us bound
  measured: 78
  unit: "%"
  tag: P
  tolerance: 0.05
  fitted: switch.latency
gather bandwidth:
  name: Large all-gather, share of 1.4 TB/s
  measured: 94
  unit: "%"
  tag: P
  tolerance: 0.05
crossover:
  name: All-gather size from which rings win
  measured: 9
  unit: MiB
  tag: P
  factor: 2
fp4 rate:
  name: FP4 multiply
  measured: 8.6
  unit: PFLOP/s
  tag: R
  tolerance: 0.1
fp8 rate:
  name: FP8 multiply
  measured: 4.5
  unit: PFLOP/s
  tag: R
  tolerance: 0.1
attention:
  name: FP8 attention
  measured: 1.65
  unit: PFLOP/s
  tag: R
  tolerance: 0.1
all-reduce:
  name: All-reduce
  measured: 1298
  unit: GB/s
  tag: R
  note: Its chips and size are not given. Ours is the bus bandwidth of 1 GiB on a tray.
all-to-all:
  name: All-to-all
  measured: 655
  unit: GB/s
  tag: R
  note: Its chips and size are not given. Ours is the bus bandwidth of 1 GiB on two trays.
qwen:
  name: Qwen 2.5 7B decode at 16,384 tokens
  measured: 2434
  unit: tokens/s
  tag: P
  note: The paper implies a batch of one, which 7 TB/s cannot take past 464.
first token:
  name: Service target, to the first token
  relation: <=
  measured: 4000
  unit: ms
  tag: P
  tolerance: 0.05
  note: The target is 300 to 4,000 ms. Ours is Qwen's prefill of 16,384 tokens.
later token:
  name: Service target, for each token
  relation: <=
  measured: 30
  unit: ms
  tag: P
  tolerance: 0.05
  note: The target is 20 to 30 ms. Ours is Qwen's decode, at the batch that explains its figure.
