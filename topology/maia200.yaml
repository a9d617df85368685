# Tags: P published, R reported (talks and press), D derived by the arithmetic shown,
# A assumed (unpublished, so chosen for the reason given).
#
# An assumed value has a plausible range, mostly from half to twice. Its ends are equal where the
# value is a grain of the emulator, or cannot change without others and the published totals.
#
# "The paper" is "Maia 200: A Software Defined Dataflow System for Large-scale AI Acceleration",
# arXiv 2608.24664v1. It writes TiB/s and GiB in places where its arithmetic is decimal; the
# decimal values are used here. Cycles are those of clock.compute, except that the device's DMA,
# noc.port_bandwidth and noc.global_bandwidth count those of clock.network.

format: 1
name: maia200
description: Maia 200 at its headline rate, 40 tiles at 1.935 GHz, four chips to a tray.

chip:
  clusters:
    value: 4 clusters
    tag: P
    source: The paper (arXiv 2608.24664v1), on the chip's layout.
  tiles_per_cluster:
    value: 10 tiles
    tag: P
    source: The paper gives 9 or 10 to a cluster; this is the full chip.

clock:
  compute:
    value: 1.935 GHz
    tag: D
    source: The paper's 10,145 TFLOP/s of FP4 / (40 tiles x 65,536 multiply-adds x 2).
  network:
    value: 2 GHz
    range: [1.5 GHz, 2.5 GHz]
    tag: A
    source: >-
      The paper gives the global network a domain of its own but no rate; close to the compute
      clock.
  memory:
    value: 100%
    range: [100%, 100%]
    tag: A
    source: HBM at the clock that gives hbm.bandwidth, in both profiles.
  cluster_percent:
    value: []
    tag: A
    source: The paper gives each cluster a domain of its own; all run at clock.compute here.
  decode_compute:
    value: 70%
    range: [50%, 90%]
    tag: A
    source: The paper lowers the compute clock for decode, by an amount that it does not give.
  sustained:
    value: 100%
    range: [90%, 100%]
    tag: A
    source: The paper's benchmarks run unthrottled, and the energies are fitted to the rated power.

tensor:
  rows:
    value: 32 rows
    tag: P
    source: The paper; a tensor unit writes or accumulates a 32x32 block.
  columns:
    value: 32 columns
    tag: P
    source: The paper; a tensor unit writes or accumulates a 32x32 block.
  depth_bf16:
    value: 8 elements
    tag: P
    source: The paper; 32x8x32, or 8,192 multiply-adds per cycle.
  depth_fp8:
    value: 32 elements
    tag: P
    source: The paper; 32x32x32, or 32,768 multiply-adds per cycle.
  depth_fp6:
    value: 32 elements
    tag: P
    source: The paper; FP6 runs at the rate of FP8.
  depth_fp4:
    value: 64 elements
    tag: P
    source: The paper; 32x64x32, or 65,536 multiply-adds per cycle.
  startup:
    value: 32 cycles
    range: [16 cycles, 64 cycles]
    tag: A
    source: Filling and draining the pipeline, taken as one cycle per row of a block.
  input_bandwidth:
    value: 1024 B/cycle
    tag: D
    source: For each input; the paper's 32x32 block of FP8, or 32x64 of FP4, every cycle.
  output_bandwidth:
    value: 2048 B/cycle
    tag: D
    source: A 32x32 block of 16-bit results every cycle.
  accumulate_bandwidth:
    value: 2048 B/cycle
    tag: D
    source: Reads a block as fast as the output port writes it.

vector:
  lanes_int8:
    value: 512 lanes
    tag: P
    source: The paper, for 8-bit integers.
  lanes_16bit:
    value: 256 lanes
    tag: P
    source: The paper, for 16-bit types and for FP8, FP6 and FP4.
  lanes_32bit:
    value: 128 lanes
    tag: P
    source: The paper, for 32-bit types.
  slots:
    value: 3 slots
    tag: D
    source: The paper's 3.07 TFLOP/s per tile / (256 lanes x 2 GHz x 2) is 3 multiply-adds.
  transcendental_slots:
    value: 4 slots
    range: [2 slots, 8 slots]
    tag: A
    source: A table look-up and a short polynomial.
  startup:
    value: 24 cycles
    range: [12 cycles, 48 cycles]
    tag: A
    source: Starting a vector program and filling a pipeline of loads, arithmetic and stores.

tile:
  sram_capacity:
    value: 3 MiB
    tag: P
    source: The paper, on the tile's memory.
  sram_bandwidth:
    value: 1024 B/cycle
    tag: D
    source: The chip's reported 80 TB/s / (40 tiles x 1.935 GHz) is 1,034, rounded to 2^10.
  dma_engines:
    value: 3 engines
    range: [2 engines, 4 engines]
    tag: A
    source: Enough to load both operands of a multiply while a result is stored.
  dma_bandwidth:
    value: 512 B/cycle
    range: [256 B/cycle, 1024 B/cycle]
    tag: A
    source: Per engine; two together fill the tile SRAM's bandwidth.
  dma_latency:
    value: 64 cycles
    range: [32 cycles, 128 cycles]
    tag: A
    source: Setting up addresses, and a round trip over the cluster's network.
  semaphores:
    value: 256 semaphores
    range: [256 semaphores, 512 semaphores]
    tag: A
    source: An 8-bit index; ample for a few ring buffers per engine.

cluster:
  sram_capacity:
    value: 35 MiB
    tag: D
    source: The paper's 35 MB read as MiB, since 40 x 3 + 4 x 35 MiB is the reported 272 MB.
  sram_bandwidth:
    value: 8192 B/cycle
    range: [4096 B/cycle, 16384 B/cycle]
    tag: A
    source: Serves the cluster's network and its global port at once, with room to spare.
  dma_engines:
    value: 4 engines
    range: [3 engines, 8 engines]
    tag: A
    source: Lets weights, activations and the KV cache move while results are written.
  dma_bandwidth:
    value: 2048 B/cycle
    range: [1024 B/cycle, 4096 B/cycle]
    tag: A
    source: Per engine; one alone fills the cluster's port on the global network.
  dma_latency:
    value: 128 cycles
    range: [64 cycles, 256 cycles]
    tag: A
    source: Twice a tile's, for the longer way over the global network.
  semaphores:
    value: 256 semaphores
    range: [256 semaphores, 512 semaphores]
    tag: A
    source: The same block as in a tile.

device:
  dma_engines:
    value: 2 engines
    range: [2 engines, 4 engines]
    tag: A
    source: One for each direction of the host link.
  dma_bandwidth:
    value: 4096 B/cycle
    range: [2048 B/cycle, 8192 B/cycle]
    tag: A
    source: Per engine; about 8 TB/s, so that one alone keeps up with HBM.
  dma_latency:
    value: 128 cycles
    range: [64 cycles, 256 cycles]
    tag: A
    source: The same way over the global network as a cluster's DMA takes.
  semaphores:
    value: 1024 semaphores
    range: [512 semaphores, 2048 semaphores]
    tag: A
    source: Four times a cluster's, as it serves all clusters and the NICs.

noc:
  mesh_bandwidth:
    value: 512 B/cycle
    range: [256 B/cycle, 1024 B/cycle]
    tag: A
    source: Each way between neighbouring tiles; the rate of one tile DMA engine.
  cluster_bandwidth:
    value: 4096 B/cycle
    range: [2048 B/cycle, 8192 B/cycle]
    tag: A
    source: Twice the global port, so that tiles can reuse data faster than it arrives.
  port_bandwidth:
    value: 2048 B/cycle
    range: [1024 B/cycle, 4096 B/cycle]
    tag: A
    source: About 4 TB/s, so that two clusters can draw all of HBM's bandwidth.
  global_bandwidth:
    value: 8192 B/cycle
    range: [4096 B/cycle, 16384 B/cycle]
    tag: A
    source: All four cluster ports at once; more than HBM and the NICs need together.
  priorities:
    value: 4 levels
    range: [2 levels, 8 levels]
    tag: A
    source: The paper gives each command a priority; two bits are assumed for it.
  burst:
    value: 256 KiB
    range: [256 KiB, 256 KiB]
    tag: A
    source: A grain of the model. Smaller shares more finely and runs slower.

hbm:
  capacity:
    value: 216 GB
    tag: R
    source: Reported outside the paper; 36 GB in each of its 6 stacks.
  bandwidth:
    value: 7 TB/s
    tag: P
    source: The paper, over all 6 stacks.
  efficiency:
    value: 88%
    range: [52%, 92%]
    tag: A
    source: >-
      Long streams usually sustain 85 to 90%. The paper measures at most 51 to 56% on
      memory-bound multiplies and blames their small size, but a true ceiling near 55% fits too.
      Decode speed depends on this assumption more than on any other.
  latency:
    value: 250 ns
    range: [125 ns, 500 ns]
    tag: A
    source: A DRAM access and the controller's queue under load.
  stacks:
    value: 6 stacks
    tag: P
    source: The paper, on the chip's memory.
  regions:
    value: 1 region
    range: [1 region, 1 region]
    tag: A
    source: The paper tells of no near and far memory, so all stacks are alike.
  far_bandwidth:
    value: 7 TB/s
    range: [7 TB/s, 7 TB/s]
    tag: A
    source: Unused with one region; all of HBM's rate, so that it sets no limit.
  far_latency:
    value: 0 ns
    range: [0 ns, 0 ns]
    tag: A
    source: Unused with one region.

host:
  bandwidth:
    value: 64 GB/s
    tag: P
    source: The paper's PCIe link, read as the rate each way.
  latency:
    value: 1 us
    range: [0.5 us, 2 us]
    tag: A
    source: Typical of a read over PCIe.
  capacity:
    value: 512 GB
    range: [256 GB, 1024 GB]
    tag: A
    source: Per chip; a host with 2 TB for a tray of four.

control:
  queue_depth:
    value: 32 instructions
    range: [16 instructions, 64 instructions]
    tag: A
    source: Per engine; deep enough for the control processor to stay ahead.
  issue:
    value: 8 cycles
    range: [4 cycles, 16 cycles]
    tag: A
    source: A control processor writes the few words of one instruction into a queue.
  local_signal:
    value: 4 cycles
    range: [2 cycles, 8 cycles]
    tag: A
    source: An update to a semaphore block beside the engine.
  remote_signal:
    value: 40 cycles
    range: [20 cycles, 80 cycles]
    tag: A
    source: A few hops over the control network to another block.
  launch:
    value: 12 us
    range: [2 us, 15 us]
    tag: A
    source: >-
      Starting a program over PCIe, and hearing that it has ended. Fitted, not predicted: with it,
      memory-bound multiplies of 113.5 MiB reach the half of HBM's bandwidth that the paper measures.

software:
  kernel_launch:
    value: 0 us
    tag: D
    source: None; in the paper, control processors run ahead of the engines within one program.
  quantising_rows:
    value: 0 rows
    tag: D
    source: None; the paper's reshaper casts at line rate.
  narrow_block:
    value: 0 elements
    tag: D
    source: None; the paper's programs choose their own blocks.
  staged_rings:
    value: 0
    tag: D
    source: None; the paper's NICs write straight into the receiver's buffer.
  collective_launch:
    value: 0 us
    tag: D
    source: None; the paper's sends and receives are instructions like any other.
  bulk_setup:
    value: 0 us
    tag: D
    source: None, as there are no staged rings.
  flagged_message:
    value: 0 B
    tag: D
    source: None, as there are no staged rings.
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
    value: 28 NICs
    tag: P
    source: The paper; 20 serve the tray's direct links and 8 the switches.
  channels:
    value: 64 channels
    range: [32 channels, 128 channels]
    tag: A
    source: Enough for several transfers in flight to each peer.
  startup:
    value: 350 ns
    range: [100 ns, 700 ns]
    tag: A
    source: >-
      To decode a command and look up its connection. With two NICs and a cable, that makes 950 ns,
      within the reported 1 us of a direct link.
  latency:
    value: 250 ns
    range: [125 ns, 500 ns]
    tag: A
    source: Transport, encryption and MAC.

fabric:
  link_bandwidth:
    value: 400 Gb/s
    tag: P
    source: The paper; 28 such links are its 1.4 TB/s each way.
  payload:
    value: 4 KiB
    range: [2 KiB, 8 KiB]
    tag: A
    source: The largest payload in common RDMA transports.
  header:
    value: 110 B
    range: [80 B, 140 B]
    tag: A
    source: >-
      Preamble and gap 20, Ethernet with checksum 18, IPv4 20, UDP 8, transport 20, and
      AES-GCM's nonce 8 and tag 16.
  train_packets:
    value: 32 packets
    range: [32 packets, 32 packets]
    tag: A
    source: The emulator's grain, not the hardware's. 1 sends every packet by itself.
  window:
    value: 4 MiB
    range: [2 MiB, 8 MiB]
    tag: A
    source: Twice what the switched links carry in a round trip between racks.
  window_step:
    value: 32 KiB
    range: [16 KiB, 64 KiB]
    tag: A
    source: A packet for each switched link.
  timeout:
    value: 50 us
    range: [25 us, 100 us]
    tag: A
    source: About ten round trips between racks.
  reroute:
    value: 100 us
    range: [50 us, 200 us]
    tag: A
    source: Typical of switches that withdraw a dead link from their routes in hardware.

tray:
  links:
    value: [[0, 7, 6, 7], [7, 0, 7, 6], [6, 7, 0, 7], [7, 6, 7, 0]]
    tag: P
    source: The paper; each chip has 7 links east-west, 7 diagonally and 6 north-south.
  cable_latency:
    value: 100 ns
    range: [50 ns, 200 ns]
    tag: A
    source: Mostly SerDes and forward error correction; the copper adds a few ns.

rack:
  trays:
    value: 12 trays
    tag: P
    source: The paper; 48 chips under each tier-0 switch.
  planes:
    value: 4 planes
    tag: P
    source: The paper.
  links_per_plane:
    value: 2 links
    tag: P
    source: The paper; 8 switched links over 4 planes.
  links_per_nic:
    value: 1 link
    tag: P
    source: The paper; every link is 400 Gb/s.
  uplinks:
    value: 32 links
    tag: P
    source: The paper; with 96 down, that is 3 to 1.
  cable_latency:
    value: 100 ns
    range: [50 ns, 200 ns]
    tag: A
    source: Copper, as in a tray.

pod:
  racks:
    value: 128 racks
    tag: P
    source: The paper; 6,144 chips.
  spines:
    value: 32 switches
    tag: P
    source: The paper.
  cable_latency:
    value: 300 ns
    range: [150 ns, 600 ns]
    tag: A
    source: Two optical modules and about 30 m of fibre.

switch:
  ports:
    value: 128 ports
    tag: P
    source: The paper.
  latency:
    value: 650 ns
    range: [300 ns, 1200 ns]
    tag: A
    source: >-
      Typical of a large Ethernet switch, and fitted: with it, a small all-gather on two trays takes
      the 5.1 us that the paper measures. That is three legs of a handshake through one switch.
  buffer:
    value: 512 KiB
    range: [512 KiB, 1024 KiB]
    tag: A
    source: About 64 MiB for the whole switch.
  pause:
    value: 256 KiB
    range: [192 KiB, 320 KiB]
    tag: A
    source: Half the buffer, which leaves room for what arrives until the pause takes hold.
  mark:
    value: 160 KiB
    range: [80 KiB, 200 KiB]
    tag: A
    source: Below the pause, so that windows shrink first. About a round trip at a link's rate.

# None of these is published. The assumed ones are typical figures for the process, and the
# multiply-adds are scaled to the rated power, so peak power is a fit and not a prediction.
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
    source: Typical of a 32-bit operation with its registers, for the process.
  instruction:
    value: 20 pJ
    range: [10 pJ, 30 pJ]
    tag: A
    source: Typical of the few instructions that a small core spends to issue one.
  tile_sram:
    value: 0.5 pJ/B
    range: [0.25 pJ/B, 0.75 pJ/B]
    tag: A
    source: Typical of wide accesses to a few MiB of SRAM, for the process.
  cluster_sram:
    value: 1.5 pJ/B
    range: [0.75 pJ/B, 2.25 pJ/B]
    tag: A
    source: Three times a tile's, for the longer wires of a larger array.
  cluster_network:
    value: 1.5 pJ/B
    range: [0.75 pJ/B, 2.25 pJ/B]
    tag: A
    source: Typical of a few mm of wire; also used for the mesh between tiles.
  global_network:
    value: 5 pJ/B
    range: [2.5 pJ/B, 7.5 pJ/B]
    tag: A
    source: Typical of wires and routers across half a large die.
  hbm:
    value: 32 pJ/B
    range: [16 pJ/B, 48 pJ/B]
    tag: A
    source: 4 pJ/bit, typical of HBM with its interface.
  host:
    value: 50 pJ/B
    range: [25 pJ/B, 75 pJ/B]
    tag: A
    source: About 6 pJ/bit, typical of PCIe.
  link:
    value: 8 pJ/bit
    tag: R
    source: Reported as under 8 pJ/bit; this is the upper bound.

power:
  rated:
    value: 750 W
    tag: P
    source: The paper, with its headline rates.
  static:
    value: 150 W
    range: [90 W, 225 W]
    tag: A
    source: A fifth of the rated power, for leakage, clocks and idle interfaces.
  nominal_clock:
    value: 1.935 GHz
    tag: D
    source: The clock behind the headline rates, with which the rated power is given.
  voltage_floor:
    value: 50%
    range: [30%, 70%]
    tag: A
    source: Half the clock then needs three quarters of the voltage, as is typical.
