# Tags and cycles are explained in maia200.yaml. The chip's own 6-bit format stands for FP6 and
# FP4 here, and its 9-bit format for FP8: their rates are the chip's, their values and sizes not.
# It does not extend maia200, since what is published for that chip is only assumed for this one.

format: 1
name: maia100
description: Maia 100, 64 tiles. Its 6-bit rate stands for FP6 and FP4, and its 9-bit for FP8.

chip:
  clusters:
    value: 16 clusters
    tag: R
    source: Reported as 16 clusters of 4 tiles.
  tiles_per_cluster:
    value: 4 tiles
    tag: R
    source: Reported as 16 clusters of 4 tiles.

clock:
  compute:
    value: 1.526 GHz
    range: [1.526 GHz, 1.526 GHz]
    tag: A
    source: Gives the reported 0.8 POP/s of BF16 with 64 tiles of 16x16x16 multiply-adds.
  network:
    value: 1.5 GHz
    range: [1.125 GHz, 1.875 GHz]
    tag: A
    source: Close to the compute clock.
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
    value: 16 rows
    range: [16 rows, 16 rows]
    tag: A
    source: A 16x16 block, with which whole depths fit all three reported rates.
  columns:
    value: 16 columns
    range: [16 columns, 16 columns]
    tag: A
    source: A 16x16 block, with which whole depths fit all three reported rates.
  depth_bf16:
    value: 16 elements
    range: [16 elements, 16 elements]
    tag: A
    source: Fitted, with the clock, to the reported 0.8 POP/s of BF16.
  depth_fp8:
    value: 30 elements
    range: [30 elements, 30 elements]
    tag: A
    source: Fitted to the reported 1.5 POP/s at 9 bits, which stands for FP8.
  depth_fp6:
    value: 60 elements
    range: [60 elements, 60 elements]
    tag: A
    source: Fitted to the reported 3 POP/s at 6 bits, which stands for FP6.
  depth_fp4:
    value: 60 elements
    range: [60 elements, 60 elements]
    tag: A
    source: No 4-bit rate is reported, so FP4 runs at the 6-bit rate.
  startup:
    value: 16 cycles
    range: [8 cycles, 32 cycles]
    tag: A
    source: Filling and draining the pipeline, taken as one cycle per row of a block.
  input_bandwidth:
    value: 1024 B/cycle
    range: [1024 B/cycle, 2048 B/cycle]
    tag: A
    source: For each input; above the 720 B of a 16x60 block of FP6, so never the limit.
  output_bandwidth:
    value: 1024 B/cycle
    range: [1024 B/cycle, 2048 B/cycle]
    tag: A
    source: A 16x16 block of FP32 every cycle, so never the limit.
  accumulate_bandwidth:
    value: 1024 B/cycle
    range: [1024 B/cycle, 2048 B/cycle]
    tag: A
    source: Reads a block as fast as the output port writes it.

vector:
  lanes_int8:
    value: 256 lanes
    range: [256 lanes, 512 lanes]
    tag: A
    source: Half of Maia 200's, for an older chip with more and smaller tiles.
  lanes_16bit:
    value: 128 lanes
    range: [128 lanes, 256 lanes]
    tag: A
    source: Half of Maia 200's, for an older chip with more and smaller tiles.
  lanes_32bit:
    value: 64 lanes
    range: [64 lanes, 128 lanes]
    tag: A
    source: Half of Maia 200's, for an older chip with more and smaller tiles.
  slots:
    value: 3 slots
    range: [2 slots, 4 slots]
    tag: A
    source: Taken over from Maia 200, for which it is derived.
  transcendental_slots:
    value: 4 slots
    range: [2 slots, 8 slots]
    tag: A
    source: As assumed for Maia 200.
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
    source: As on Maia 200; only the chip's total of about 500 MB is reported.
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
    value: 18 MiB
    range: [14.4 MiB, 27 MiB]
    tag: A
    source: What the tiles leave of the reported 500 MB; 64 x 3 + 16 x 18 MiB is 503 MB.
  sram_bandwidth:
    value: 4096 B/cycle
    range: [2048 B/cycle, 8192 B/cycle]
    tag: A
    source: Serves the cluster's network and its global port at once, with room to spare.
  dma_engines:
    value: 4 engines
    range: [3 engines, 8 engines]
    tag: A
    source: As assumed for Maia 200.
  dma_bandwidth:
    value: 1024 B/cycle
    range: [512 B/cycle, 2048 B/cycle]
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
    value: 2048 B/cycle
    range: [1024 B/cycle, 4096 B/cycle]
    tag: A
    source: Per engine; about 3 TB/s, so that one alone keeps up with HBM.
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
    value: 2048 B/cycle
    range: [1024 B/cycle, 4096 B/cycle]
    tag: A
    source: Twice the global port, so that tiles can reuse data faster than it arrives.
  port_bandwidth:
    value: 1024 B/cycle
    range: [512 B/cycle, 2048 B/cycle]
    tag: A
    source: About 1.5 TB/s, so that two clusters can draw all of HBM's bandwidth.
  global_bandwidth:
    value: 4096 B/cycle
    range: [2048 B/cycle, 8192 B/cycle]
    tag: A
    source: About 6 TB/s; more than HBM and the NICs need together.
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
    value: 64 GB
    tag: R
    source: Reported in talks and the press.
  bandwidth:
    value: 1.8 TB/s
    tag: R
    source: Reported in talks and the press.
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
    value: 4 stacks
    range: [4 stacks, 4 stacks]
    tag: A
    source: 16 GB and 450 GB/s each, typical of HBM2E.
  regions:
    value: 1 region
    range: [1 region, 1 region]
    tag: A
    source: No near and far memory is reported, so all stacks are alike.
  far_bandwidth:
    value: 1.8 TB/s
    range: [1.8 TB/s, 1.8 TB/s]
    tag: A
    source: Unused with one region; all of HBM's rate, so that it sets no limit.
  far_latency:
    value: 0 ns
    range: [0 ns, 0 ns]
    tag: A
    source: Unused with one region.

host:
  bandwidth:
    value: 32 GB/s
    range: [32 GB/s, 64 GB/s]
    tag: A
    source: Half of Maia 200's, for one generation of PCIe earlier.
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
    value: 12 NICs
    tag: R
    source: Reported as 12 x 400 Gb/s, of which 9 are direct and 3 switched.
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
    source: Reported as 12 x 400 Gb/s.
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
    value: 1.5 MiB
    range: [0.75 MiB, 3 MiB]
    tag: A
    source: Twice what the switched links carry in a round trip between racks.
  window_step:
    value: 12 KiB
    range: [6 KiB, 24 KiB]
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
    value: [[0, 3, 3, 3], [3, 0, 3, 3], [3, 3, 0, 3], [3, 3, 3, 0]]
    tag: R
    source: Reported as 3 links to each of a chip's three peers.
  cable_latency:
    value: 100 ns
    range: [50 ns, 200 ns]
    tag: A
    source: As assumed for Maia 200.

rack:
  trays:
    value: 8 trays
    tag: R
    source: Reported as 32 chips in a rack.
  planes:
    value: 3 planes
    range: [3 planes, 3 planes]
    tag: A
    source: One for each of the 3 switched links that are reported.
  links_per_plane:
    value: 1 link
    range: [1 link, 1 link]
    tag: A
    source: 3 switched links over 3 planes.
  links_per_nic:
    value: 1 link
    tag: R
    source: Reported as 400 Gb/s each.
  uplinks:
    value: 32 links
    range: [32 links, 32 links]
    tag: A
    source: What 32 links down leave of 64 ports.
  cable_latency:
    value: 100 ns
    range: [50 ns, 200 ns]
    tag: A
    source: As assumed for Maia 200.

pod:
  racks:
    value: 64 racks
    range: [64 racks, 64 racks]
    tag: A
    source: The most that two tiers of 64 ports can join.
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
    value: 64 ports
    range: [64 ports, 64 ports]
    tag: A
    source: A switch of 25.6 Tb/s, typical of its time.
  latency:
    value: 650 ns
    range: [300 ns, 1200 ns]
    tag: A
    source: As assumed for Maia 200.
  buffer:
    value: 512 KiB
    range: [512 KiB, 1024 KiB]
    tag: A
    source: As assumed for Maia 200.
  pause:
    value: 256 KiB
    range: [192 KiB, 320 KiB]
    tag: A
    source: As assumed for Maia 200.
  mark:
    value: 160 KiB
    range: [80 KiB, 200 KiB]
    tag: A
    source: As assumed for Maia 200.

energy:
  mac_bf16:
    value: 740 fJ
    range: [592 fJ, 888 fJ]
    tag: A
    source: >-
      Scaled so that a chip at peak draws about its rated power. That makes peak power a fit, not a
      prediction.
  mac_fp8:
    value: 400 fJ
    range: [320 fJ, 480 fJ]
    tag: A
    source: Fitted to the rated power, like mac_bf16.
  mac_fp6:
    value: 200 fJ
    range: [160 fJ, 240 fJ]
    tag: A
    source: Fitted to the rated power, like mac_bf16.
  mac_fp4:
    value: 200 fJ
    range: [160 fJ, 240 fJ]
    tag: A
    source: The same as FP6, whose multipliers it uses.
  vector_slot:
    value: 1.2 pJ
    range: [0.6 pJ, 1.8 pJ]
    tag: A
    source: A fifth above Maia 200's, for an older process.
  instruction:
    value: 24 pJ
    range: [12 pJ, 36 pJ]
    tag: A
    source: A fifth above Maia 200's, for an older process.
  tile_sram:
    value: 0.6 pJ/B
    range: [0.3 pJ/B, 0.9 pJ/B]
    tag: A
    source: A fifth above Maia 200's, for an older process.
  cluster_sram:
    value: 1.8 pJ/B
    range: [0.9 pJ/B, 2.7 pJ/B]
    tag: A
    source: A fifth above Maia 200's, for an older process.
  cluster_network:
    value: 1.8 pJ/B
    range: [0.9 pJ/B, 2.7 pJ/B]
    tag: A
    source: A fifth above Maia 200's, for an older process.
  global_network:
    value: 6 pJ/B
    range: [3 pJ/B, 9 pJ/B]
    tag: A
    source: A fifth above Maia 200's, for an older process.
  hbm:
    value: 40 pJ/B
    range: [20 pJ/B, 60 pJ/B]
    tag: A
    source: 5 pJ/bit, typical of older HBM with its interface.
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
    value: 500 W
    tag: R
    source: Reported as the power it is provisioned at.
  static:
    value: 100 W
    range: [60 W, 150 W]
    tag: A
    source: A fifth of the rated power, for leakage, clocks and idle interfaces.
  nominal_clock:
    value: 1.526 GHz
    range: [1.526 GHz, 1.526 GHz]
    tag: A
    source: The clock fitted to the reported peak rates.
  voltage_floor:
    value: 50%
    range: [30%, 70%]
    tag: A
    source: As assumed for Maia 200.
