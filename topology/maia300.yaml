# Tags and cycles are explained in maia200.yaml. Little is known of this chip's insides.
# It does not extend maia200, since what is published for that chip is only assumed for this one.
#
# Reported, but with no number to enter here: MXFP4 for weights and the KV cache; storage formats
# below 3 bits, converted in hardware, whose encodings are unknown; and the intended mapping, with
# tensor parallelism within a rack, and experts and pipelines across racks.

format: 1
name: maia300
description: Maia 300, 48 tiles at 2.19 GHz, four chips to a tray in two linked pairs.

chip:
  clusters:
    value: 4 clusters
    tag: R
    source: Reported as 4 clusters of 12 tiles.
  tiles_per_cluster:
    value: 12 tiles
    tag: R
    source: Reported as 4 clusters of 12 tiles.

clock:
  compute:
    value: 2.19 GHz
    tag: D
    source: >-
      The reported 13.8 PFLOP/s of FP4 / (48 tiles x 65,536 multiply-adds x 2), if the tensor unit
      is Maia 200's.
  network:
    value: 2 GHz
    range: [1.5 GHz, 2.5 GHz]
    tag: A
    source: As assumed for Maia 200.
  memory:
    value: 100%
    range: [100%, 100%]
    tag: A
    source: As assumed for Maia 200.
  cluster_percent:
    value: []
    tag: A
    source: As assumed for Maia 200.
  decode_compute:
    value: 70%
    range: [50%, 90%]
    tag: A
    source: As assumed for Maia 200.
  sustained:
    value: 100%
    range: [90%, 100%]
    tag: A
    source: Unthrottled, as on Maia 200.

tensor:
  rows:
    value: 32 rows
    range: [32 rows, 32 rows]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  columns:
    value: 32 columns
    range: [32 columns, 32 columns]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  depth_bf16:
    value: 8 elements
    range: [8 elements, 8 elements]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  depth_fp8:
    value: 32 elements
    range: [32 elements, 32 elements]
    tag: A
    source: As on Maia 200; half of FP4's, as the reported 6.9 PFLOP/s requires.
  depth_fp6:
    value: 32 elements
    range: [32 elements, 32 elements]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  depth_fp4:
    value: 64 elements
    range: [64 elements, 64 elements]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  startup:
    value: 32 cycles
    range: [16 cycles, 64 cycles]
    tag: A
    source: As assumed for Maia 200.
  input_bandwidth:
    value: 1024 B/cycle
    range: [1024 B/cycle, 2048 B/cycle]
    tag: A
    source: Taken over from Maia 200, for which it is derived.
  output_bandwidth:
    value: 2048 B/cycle
    range: [2048 B/cycle, 4096 B/cycle]
    tag: A
    source: Taken over from Maia 200, for which it is derived.
  accumulate_bandwidth:
    value: 2048 B/cycle
    range: [2048 B/cycle, 4096 B/cycle]
    tag: A
    source: Taken over from Maia 200, for which it is derived.

vector:
  lanes_int8:
    value: 512 lanes
    range: [512 lanes, 1024 lanes]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  lanes_16bit:
    value: 256 lanes
    range: [256 lanes, 512 lanes]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  lanes_32bit:
    value: 128 lanes
    range: [128 lanes, 256 lanes]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  slots:
    value: 3 slots
    range: [2 slots, 4 slots]
    tag: A
    source: Taken over from Maia 200, for which it is derived.
  transcendental_slots:
    value: 4 slots
    range: [2 slots, 8 slots]
    tag: A
    source: >-
      As assumed for Maia 200. Instructions for softmax and for narrow casts are reported, but not
      their rates.
  startup:
    value: 24 cycles
    range: [12 cycles, 48 cycles]
    tag: A
    source: As assumed for Maia 200.

tile:
  sram_capacity:
    value: 3 MiB
    range: [3 MiB, 4 MiB]
    tag: A
    source: Taken over from Maia 200, for which it is published.
  sram_bandwidth:
    value: 1024 B/cycle
    range: [512 B/cycle, 2048 B/cycle]
    tag: A
    source: Taken over from Maia 200, for which it is derived.
  dma_engines:
    value: 3 engines
    range: [2 engines, 4 engines]
    tag: A
    source: As assumed for Maia 200.
  dma_bandwidth:
    value: 512 B/cycle
    range: [256 B/cycle, 1024 B/cycle]
    tag: A
    source: As assumed for Maia 200.
  dma_latency:
    value: 64 cycles
    range: [32 cycles, 128 cycles]
    tag: A
    source: As assumed for Maia 200.
  semaphores:
    value: 256 semaphores
    range: [256 semaphores, 512 semaphores]
    tag: A
    source: As assumed for Maia 200.

cluster:
  sram_capacity:
    value: 35 MiB
    range: [28 MiB, 52.5 MiB]
    tag: A
    source: Taken over from Maia 200, for which it is derived.
  sram_bandwidth:
    value: 16384 B/cycle
    range: [8192 B/cycle, 32768 B/cycle]
    tag: A
    source: Serves the cluster's network and its global port at once, with room to spare.
  dma_engines:
    value: 4 engines
    range: [3 engines, 8 engines]
    tag: A
    source: As assumed for Maia 200.
  dma_bandwidth:
    value: 4096 B/cycle
    range: [2048 B/cycle, 8192 B/cycle]
    tag: A
    source: Per engine; one alone fills the cluster's port on the global network.
  dma_latency:
    value: 128 cycles
    range: [64 cycles, 256 cycles]
    tag: A
    source: As assumed for Maia 200.
  semaphores:
    value: 256 semaphores
    range: [256 semaphores, 512 semaphores]
    tag: A
    source: As assumed for Maia 200.

device:
  dma_engines:
    value: 2 engines
    range: [2 engines, 4 engines]
    tag: A
    source: As assumed for Maia 200.
  dma_bandwidth:
    value: 8192 B/cycle
    range: [4096 B/cycle, 16384 B/cycle]
    tag: A
    source: Per engine; about 16 TB/s, so that one alone keeps up with what HBM sustains.
  dma_latency:
    value: 128 cycles
    range: [64 cycles, 256 cycles]
    tag: A
    source: As assumed for Maia 200.
  semaphores:
    value: 1024 semaphores
    range: [512 semaphores, 2048 semaphores]
    tag: A
    source: As assumed for Maia 200.

noc:
  mesh_bandwidth:
    value: 512 B/cycle
    range: [256 B/cycle, 1024 B/cycle]
    tag: A
    source: As assumed for Maia 200.
  cluster_bandwidth:
    value: 8192 B/cycle
    range: [4096 B/cycle, 16384 B/cycle]
    tag: A
    source: Twice the global port, so that tiles can reuse data faster than it arrives.
  port_bandwidth:
    value: 4096 B/cycle
    range: [2048 B/cycle, 8192 B/cycle]
    tag: A
    source: About 8 TB/s; a cluster can draw its own region and the far path at once.
  global_bandwidth:
    value: 16384 B/cycle
    range: [8192 B/cycle, 32768 B/cycle]
    tag: A
    source: All four cluster ports at once; more than HBM and the NICs need together.
  priorities:
    value: 4 levels
    range: [2 levels, 8 levels]
    tag: A
    source: As assumed for Maia 200.
  burst:
    value: 256 KiB
    range: [256 KiB, 256 KiB]
    tag: A
    source: A grain of the model. Smaller shares more finely and runs slower.

hbm:
  capacity:
    value: 288 GB
    tag: P
    source: Microsoft's Azure blog, on the chip's HBM4.
  bandwidth:
    value: 18 TB/s
    tag: P
    source: Microsoft's Azure blog, on the chip's HBM4.
  efficiency:
    value: 88%
    range: [52%, 92%]
    tag: A
    source: >-
      Long streams usually sustain 85 to 90%. Decode speed depends on this assumption more than on
      any other.
  latency:
    value: 250 ns
    range: [125 ns, 500 ns]
    tag: A
    source: As assumed for Maia 200.
  stacks:
    value: 8 stacks
    tag: R
    source: Reported as 8 stacks on two memory dies.
  regions:
    value: 4 regions
    tag: R
    source: Reported as 4; Microsoft's Azure blog says only that access is non-uniform.
  far_bandwidth:
    value: 2.25 TB/s
    range: [1.125 TB/s, 4.5 TB/s]
    tag: A
    source: Half of a region's 4.5 TB/s, for a narrower way between chiplets.
  far_latency:
    value: 50 ns
    range: [25 ns, 100 ns]
    tag: A
    source: A crossing between chiplets and a few more routers, there and back.

host:
  bandwidth:
    value: 128 GB/s
    tag: R
    source: Reported by one source as PCIe Gen6 x16, which is about this much each way.
  latency:
    value: 1 us
    range: [0.5 us, 2 us]
    tag: A
    source: As assumed for Maia 200.
  capacity:
    value: 512 GB
    range: [256 GB, 1024 GB]
    tag: A
    source: As assumed for Maia 200.

control:
  queue_depth:
    value: 32 instructions
    range: [16 instructions, 64 instructions]
    tag: A
    source: As assumed for Maia 200.
  issue:
    value: 8 cycles
    range: [4 cycles, 16 cycles]
    tag: A
    source: As assumed for Maia 200.
  local_signal:
    value: 4 cycles
    range: [2 cycles, 8 cycles]
    tag: A
    source: As assumed for Maia 200.
  remote_signal:
    value: 40 cycles
    range: [20 cycles, 80 cycles]
    tag: A
    source: As assumed for Maia 200.
  launch:
    value: 12 us
    range: [2 us, 15 us]
    tag: A
    source: As fitted for Maia 200.

software:
  kernel_launch:
    value: 0 us
    range: [0 us, 0 us]
    tag: A
    source: None, as on Maia 200.
  quantising_rows:
    value: 0 rows
    range: [0 rows, 0 rows]
    tag: A
    source: None, as on Maia 200.
  narrow_block:
    value: 0 elements
    range: [0 elements, 0 elements]
    tag: A
    source: None, as on Maia 200.
  staged_rings:
    value: 0
    range: [0, 0]
    tag: A
    source: None, as on Maia 200.
  collective_launch:
    value: 0 us
    range: [0 us, 0 us]
    tag: A
    source: None, as on Maia 200.
  bulk_setup:
    value: 0 us
    range: [0 us, 0 us]
    tag: A
    source: None, as on Maia 200.
  flagged_message:
    value: 0 B
    range: [0 B, 0 B]
    tag: A
    source: None, as on Maia 200.
  step:
    value: 0 us
    range: [0 us, 500 us]
    tag: A
    source: The host prepares the next step while this one runs.
  sequence:
    value: 0 us
    range: [0 us, 5 us]
    tag: A
    source: Likewise hidden.
  request:
    value: 0 ms
    range: [0 ms, 20 ms]
    tag: A
    source: Times count from when the scheduler has a request.

nic:
  count:
    value: 32 NICs
    tag: R
    source: Reported as 32 x 400 Gb/s.
  channels:
    value: 64 channels
    range: [32 channels, 128 channels]
    tag: A
    source: As assumed for Maia 200.
  startup:
    value: 350 ns
    range: [100 ns, 700 ns]
    tag: A
    source: As assumed for Maia 200.
  latency:
    value: 250 ns
    range: [125 ns, 500 ns]
    tag: A
    source: As assumed for Maia 200.

fabric:
  link_bandwidth:
    value: 400 Gb/s
    tag: R
    source: Reported as 32 x 400 Gb/s.
  payload:
    value: 4 KiB
    range: [2 KiB, 8 KiB]
    tag: A
    source: As assumed for Maia 200.
  header:
    value: 110 B
    range: [80 B, 140 B]
    tag: A
    source: As assumed for Maia 200.
  train_packets:
    value: 32 packets
    range: [32 packets, 32 packets]
    tag: A
    source: The emulator's grain, not the hardware's. 1 sends every packet by itself.
  window:
    value: 8 MiB
    range: [4 MiB, 16 MiB]
    tag: A
    source: Twice what the switched links carry in a round trip between racks.
  window_step:
    value: 120 KiB
    range: [60 KiB, 240 KiB]
    tag: A
    source: A packet for each switched link.
  timeout:
    value: 50 us
    range: [25 us, 100 us]
    tag: A
    source: As assumed for Maia 200.
  reroute:
    value: 100 us
    range: [50 us, 200 us]
    tag: A
    source: As assumed for Maia 200.

tray:
  links:
    value: [[0, 17, 0, 0], [17, 0, 0, 0], [0, 0, 0, 17], [0, 0, 17, 0]]
    tag: A
    source: >-
      About half the bandwidth reportedly stays between pairs of chips. The reported 750 GB/s to the
      switches takes 15 of the 32 NICs, which leaves 17.
  cable_latency:
    value: 100 ns
    range: [50 ns, 200 ns]
    tag: A
    source: As assumed for Maia 200.

rack:
  trays:
    value: 24 trays
    tag: R
    source: Reported as 24 trays of 4, joined by copper; the 96 chips are published.
  planes:
    value: 6 planes
    range: [6 planes, 6 planes]
    tag: A
    source: One for each of the rack's 6 published switch chips.
  links_per_plane:
    value: 5 links
    range: [5 links, 5 links]
    tag: A
    source: 30 links of 200 Gb/s make the reported 750 GB/s to the switches.
  links_per_nic:
    value: 2 links
    range: [2 links, 2 links]
    tag: A
    source: 15 NICs divide evenly over 6 planes only in lanes of 200 Gb/s.
  uplinks:
    value: 32 links
    range: [32 links, 32 links]
    tag: A
    source: What 480 links down leave of 512 ports. The resulting 15 to 1 is a guess.
  cable_latency:
    value: 100 ns
    range: [50 ns, 200 ns]
    tag: A
    source: As assumed for Maia 200.

pod:
  racks:
    value: 128 racks
    tag: R
    source: Reported as 12,288 chips in one fabric, with an optical second tier.
  spines:
    value: 32 switches
    range: [32 switches, 32 switches]
    tag: A
    source: One for each uplink, as on Maia 200.
  cable_latency:
    value: 300 ns
    range: [150 ns, 600 ns]
    tag: A
    source: As assumed for Maia 200.

switch:
  ports:
    value: 512 ports
    range: [512 ports, 512 ports]
    tag: A
    source: A switch of 102.4 Tb/s in lanes of 200 Gb/s.
  latency:
    value: 650 ns
    range: [300 ns, 1200 ns]
    tag: A
    source: As assumed for Maia 200.
  buffer:
    value: 256 KiB
    range: [256 KiB, 512 KiB]
    tag: A
    source: Half of Maia 200's, for links half as fast.
  pause:
    value: 128 KiB
    range: [96 KiB, 160 KiB]
    tag: A
    source: Half the buffer, as for Maia 200.
  mark:
    value: 80 KiB
    range: [40 KiB, 100 KiB]
    tag: A
    source: Half of Maia 200's, for links half as fast.

energy:
  mac_bf16:
    value: 640 fJ
    range: [512 fJ, 768 fJ]
    tag: A
    source: >-
      Scaled so that a chip at peak draws about its rated power. That makes peak power a fit, not a
      prediction.
  mac_fp8:
    value: 145 fJ
    range: [116 fJ, 174 fJ]
    tag: A
    source: Fitted to the rated power, like mac_bf16.
  mac_fp6:
    value: 110 fJ
    range: [88 fJ, 132 fJ]
    tag: A
    source: About halfway between the fitted figures for FP8 and FP4.
  mac_fp4:
    value: 72 fJ
    range: [58 fJ, 86 fJ]
    tag: A
    source: Fitted to the rated power, like mac_bf16.
  vector_slot:
    value: 1 pJ
    range: [0.5 pJ, 1.5 pJ]
    tag: A
    source: As assumed for Maia 200.
  instruction:
    value: 20 pJ
    range: [10 pJ, 30 pJ]
    tag: A
    source: As assumed for Maia 200.
  tile_sram:
    value: 0.5 pJ/B
    range: [0.25 pJ/B, 0.75 pJ/B]
    tag: A
    source: As assumed for Maia 200.
  cluster_sram:
    value: 1.5 pJ/B
    range: [0.75 pJ/B, 2.25 pJ/B]
    tag: A
    source: As assumed for Maia 200.
  cluster_network:
    value: 1.5 pJ/B
    range: [0.75 pJ/B, 2.25 pJ/B]
    tag: A
    source: As assumed for Maia 200.
  global_network:
    value: 5 pJ/B
    range: [2.5 pJ/B, 7.5 pJ/B]
    tag: A
    source: As assumed for Maia 200.
  hbm:
    value: 24 pJ/B
    range: [12 pJ/B, 36 pJ/B]
    tag: A
    source: 3 pJ/bit, a quarter below Maia 200's for HBM4's wider interface.
  host:
    value: 50 pJ/B
    range: [25 pJ/B, 75 pJ/B]
    tag: A
    source: As assumed for Maia 200.
  link:
    value: 8 pJ/bit
    range: [4 pJ/bit, 12 pJ/bit]
    tag: A
    source: Taken over from Maia 200, for which it is reported.

power:
  rated:
    value: 950 W
    tag: R
    source: Reported in talks and the press.
  static:
    value: 190 W
    range: [114 W, 285 W]
    tag: A
    source: A fifth of the rated power, for leakage, clocks and idle interfaces.
  nominal_clock:
    value: 2.19 GHz
    tag: D
    source: The clock behind the reported peak rates.
  voltage_floor:
    value: 50%
    range: [30%, 70%]
    tag: A
    source: As assumed for Maia 200.
