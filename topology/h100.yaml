# Eight H100 SXM GPUs in Maia's terms: a multiprocessor is a tile, the L2 is the clusters' SRAM,
# and NVSwitch is tier 0. `software` has what CUDA graphs, NCCL and vLLM add. Tags and ranges are
# explained in maia200.yaml; here P is published by NVIDIA. docs/fidelity.md has the errors.

format: 1
name: h100
description: A node of eight NVIDIA H100 SXM GPUs, under vLLM and NCCL.

chip:
  clusters:
    value: 4 clusters
    range: [4 clusters, 4 clusters]
    tag: A
    source: >-
      The L2 has two partitions, each halved here so that attention can deal out four sequences at
      once.
  tiles_per_cluster:
    value: 33 tiles
    tag: D
    source: The 132 multiprocessors of NVIDIA's H100 white paper, in 4 clusters.

clock:
  compute:
    value: 1.83 GHz
    tag: D
    source: The white paper's 989.4 TFLOP/s of BF16 / (132 x 2,048 multiply-adds x 2).
  network:
    value: 1.83 GHz
    range: [1.373 GHz, 2.288 GHz]
    tag: A
    source: Taken as the compute clock.
  memory:
    value: 100%
    range: [100%, 100%]
    tag: A
    source: HBM at the clock that gives hbm.bandwidth.
  cluster_percent:
    value: []
    tag: A
    source: All run at one clock.
  decode_compute:
    value: 100%
    range: [80%, 100%]
    tag: A
    source: Serving engines leave the clock alone.
  sustained:
    value: 88%
    range: [70%, 100%]
    tag: A
    source: Dense multiplies reach the 700 W limit, and the clock falls to hold it.

tensor:
  rows:
    value: 16 rows
    tag: P
    source: >-
      PTX's m16n8k16, which the four tensor cores of a multiprocessor together do once a cycle.
  columns:
    value: 8 columns
    tag: P
    source: The same instruction.
  depth_bf16:
    value: 16 elements
    tag: P
    source: The same; 2,048 multiply-adds per cycle.
  depth_fp8:
    value: 32 elements
    tag: P
    source: PTX's m16n8k32; twice the rate of BF16.
  depth_fp6:
    value: 32 elements
    tag: D
    source: There is no such unit; widened to FP8.
  depth_fp4:
    value: 32 elements
    tag: D
    source: There is no such unit; widened to FP8.
  startup:
    value: 32 cycles
    range: [16 cycles, 64 cycles]
    tag: A
    source: About the latency of one tensor instruction.
  input_bandwidth:
    value: 512 B/cycle
    tag: D
    source: A 16x16 block of BF16 every cycle, as registers and shared memory feed it together.
  output_bandwidth:
    value: 512 B/cycle
    tag: D
    source: A 16x8 block of FP32 every cycle, in registers.
  accumulate_bandwidth:
    value: 512 B/cycle
    tag: D
    source: The same block.

vector:
  lanes_int8:
    value: 256 lanes
    tag: D
    source: The white paper's 64 integer lanes, with four bytes in each.
  lanes_16bit:
    value: 256 lanes
    tag: P
    source: The white paper; twice the rate of FP32.
  lanes_32bit:
    value: 128 lanes
    tag: P
    source: The white paper's FP32 cores.
  slots:
    value: 1 slot
    tag: P
    source: Each core starts one multiply-add a cycle.
  transcendental_slots:
    value: 4 slots
    range: [2 slots, 8 slots]
    tag: A
    source: 16 special-function units need 8, but run beside the cores.
  startup:
    value: 32 cycles
    range: [16 cycles, 64 cycles]
    tag: A
    source: The latency of shared memory.

tile:
  sram_capacity:
    value: 484 KiB
    tag: D
    source: >-
      The white paper's 228 KiB of shared memory and 256 KiB of registers, which hold the sums.
  sram_bandwidth:
    value: 128 B/cycle
    tag: P
    source: The 32 banks of shared memory, 4 B each, in NVIDIA's programming guide.
  dma_engines:
    value: 3 engines
    range: [2 engines, 4 engines]
    tag: A
    source: Both operands load while a result is stored.
  dma_bandwidth:
    value: 64 B/cycle
    tag: R
    source: >-
      What a multiprocessor can load from the L2 by itself; the other operand comes by multicast.
  dma_latency:
    value: 196 cycles
    tag: D
    source: >-
      The mean of a load that hits the L2, which is 262 by Luo et al., arXiv 2402.13499, and a
      store, which goes one way.
  semaphores:
    value: 256 semaphores
    range: [256 semaphores, 512 semaphores]
    tag: A
    source: Barriers lie in shared memory, so there are plenty.

cluster:
  sram_capacity:
    value: 12.5 MiB
    tag: D
    source: A quarter of the white paper's 50 MB of L2, read as MiB.
  sram_bandwidth:
    value: 8192 B/cycle
    range: [4096 B/cycle, 16384 B/cycle]
    tag: A
    source: Serves the multiprocessors and HBM at once.
  dma_engines:
    value: 4 engines
    range: [3 engines, 8 engines]
    tag: A
    source: They stand for the L2's fills and write-backs.
  dma_bandwidth:
    value: 2048 B/cycle
    range: [1024 B/cycle, 4096 B/cycle]
    tag: A
    source: No limit of its own here.
  dma_latency:
    value: 0 cycles
    range: [0 cycles, 0 cycles]
    tag: A
    source: A miss adds only hbm.latency.
  semaphores:
    value: 256 semaphores
    range: [256 semaphores, 512 semaphores]
    tag: A
    source: No limit of its own here.

device:
  dma_engines:
    value: 2 engines
    range: [2 engines, 4 engines]
    tag: A
    source: One for the host link and the KV cache, and one for collectives.
  dma_bandwidth:
    value: 512 B/cycle
    range: [128 B/cycle, 2048 B/cycle]
    tag: A
    source: What the few multiprocessors that NCCL takes can copy.
  dma_latency:
    value: 0 cycles
    range: [0 cycles, 0 cycles]
    tag: A
    source: Counted in hbm.latency.
  semaphores:
    value: 1024 semaphores
    range: [512 semaphores, 2048 semaphores]
    tag: A
    source: No limit of its own here.

noc:
  mesh_bandwidth:
    value: 16 B/cycle
    range: [8 B/cycle, 32 B/cycle]
    tag: A
    source: Between multiprocessors; about 3.3 TB/s in all. The shipped kernels do not use it.
  cluster_bandwidth:
    value: 4224 B/cycle
    range: [2112 B/cycle, 4224 B/cycle]
    tag: A
    source: No limit of its own, since multicasts spare the L2 most of its reads.
  port_bandwidth:
    value: 2048 B/cycle
    range: [1024 B/cycle, 4096 B/cycle]
    tag: A
    source: No limit of its own here.
  global_bandwidth:
    value: 8192 B/cycle
    range: [4096 B/cycle, 16384 B/cycle]
    tag: A
    source: No limit of its own here.
  priorities:
    value: 4 levels
    range: [2 levels, 8 levels]
    tag: A
    source: As on Maia, so that the same kernels run.
  burst:
    value: 256 KiB
    range: [256 KiB, 256 KiB]
    tag: A
    source: A grain of the model. Smaller shares more finely and runs slower.

hbm:
  capacity:
    value: 80 GB
    tag: P
    source: >-
      NVIDIA's data sheet. The chip has 80 GiB, and a serving engine leaves about the difference
      unused.
  bandwidth:
    value: 3.35 TB/s
    tag: P
    source: The data sheet.
  efficiency:
    value: 90%
    range: [80%, 97%]
    tag: A
    source: What long streams sustain.
  latency:
    value: 60 ns
    tag: D
    source: >-
      The mean of a read, to which a miss adds 217 cycles by Luo et al., arXiv 2402.13499, and a
      write, which ends in the L2.
  stacks:
    value: 5 stacks
    tag: P
    source: The white paper.
  regions:
    value: 1 region
    range: [1 region, 1 region]
    tag: A
    source: The way between the L2's partitions is not modelled.
  far_bandwidth:
    value: 3.35 TB/s
    range: [3.35 TB/s, 3.35 TB/s]
    tag: A
    source: Unused with one region.
  far_latency:
    value: 0 ns
    range: [0 ns, 0 ns]
    tag: A
    source: Unused with one region.

host:
  bandwidth:
    value: 64 GB/s
    tag: P
    source: The data sheet's PCIe 5, each way.
  latency:
    value: 1 us
    range: [0.5 us, 2 us]
    tag: A
    source: Typical of a read over PCIe.
  capacity:
    value: 256 GB
    range: [128 GB, 512 GB]
    tag: A
    source: Per GPU; a host with 2 TB for eight.

control:
  queue_depth:
    value: 32 instructions
    range: [16 instructions, 64 instructions]
    tag: A
    source: Deep enough to stay ahead.
  issue:
    value: 8 cycles
    range: [4 cycles, 16 cycles]
    tag: A
    source: A warp starts one asynchronous instruction.
  local_signal:
    value: 16 cycles
    range: [8 cycles, 32 cycles]
    tag: A
    source: A barrier in shared memory.
  remote_signal:
    value: 16 cycles
    range: [8 cycles, 32 cycles]
    tag: A
    source: The way to the L2 is counted in tile.dma_latency.
  launch:
    value: 1 us
    range: [0 us, 5 us]
    tag: A
    source: Starting and ending a run of kernels, from a captured graph.

software:
  kernel_launch:
    value: 1.2 us
    range: [0.5 us, 4 us]
    tag: A
    source: From one kernel's end to the next one's first load, in a captured graph.
  quantising_rows:
    value: 1 row
    tag: R
    source: vLLM narrows activations in a kernel of its own, with a block of threads for each token.
  narrow_block:
    value: 128 elements
    tag: R
    source: vLLM's FP8 multiplies are a few CUTLASS kernels, with blocks of up to 128x128.
  staged_rings:
    value: 1
    tag: R
    source: NCCL's rings pass data through buffers of their own.
  collective_launch:
    value: 4.7 us
    range: [1 us, 8 us]
    tag: A
    source: Starting a collective's kernel, until it first sends.
  bulk_setup:
    value: 9 us
    range: [2 us, 40 us]
    tag: A
    source: >-
      Starting all of NCCL's channels, and the memory fences of its protocol for large messages.
  flagged_message:
    value: 16 KiB
    tag: R
    source: The default of NCCL_P2P_LL_THRESHOLD.
  step:
    value: 1 ms
    range: [0 ms, 5 ms]
    tag: A
    source: Scheduling, sampling and handing over a step in vLLM.
  sequence:
    value: 10 us
    range: [0 us, 100 us]
    tag: A
    source: vLLM's bookkeeping for each sequence in a step.
  request:
    value: 20 ms
    range: [0 ms, 100 ms]
    tag: A
    source: HTTP, tokenising, and the ways between vLLM's processes.

nic:
  count:
    value: 18 NICs
    tag: P
    source: The white paper's NVLinks.
  channels:
    value: 64 channels
    range: [32 channels, 128 channels]
    tag: A
    source: No limit of its own here.
  startup:
    value: 20 ns
    range: [10 ns, 40 ns]
    tag: A
    source: A store to a peer needs no command.
  latency:
    value: 25 ns
    range: [12.5 ns, 50 ns]
    tag: A
    source: Through the crossbar and a link's controller.

fabric:
  link_bandwidth:
    value: 25 GB/s
    tag: P
    source: The white paper; 18 make 450 GB/s each way.
  payload:
    value: 256 B
    tag: R
    source: NVLink's largest packet.
  header:
    value: 32 B
    range: [16 B, 64 B]
    tag: A
    source: Flits for the header and the address, on a packet and on its acknowledgement.
  train_packets:
    value: 1024 packets
    range: [1024 packets, 1024 packets]
    tag: A
    source: The emulator's grain, not the hardware's. 1 sends every packet by itself.
  window:
    value: 4 MiB
    range: [2 MiB, 8 MiB]
    tag: A
    source: NVLink has credits and no window, so this is too large to matter.
  window_step:
    value: 32 KiB
    range: [16 KiB, 64 KiB]
    tag: A
    source: No limit of its own here.
  timeout:
    value: 50 us
    range: [25 us, 100 us]
    tag: A
    source: Only faults lose packets.
  reroute:
    value: 100 us
    range: [50 us, 200 us]
    tag: A
    source: Only faults need it.

tray:
  links:
    value:
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
      - [0, 0, 0, 0, 0, 0, 0, 0]
    tag: P
    source: Eight GPUs, joined only through the switches.
  cable_latency:
    value: 50 ns
    range: [50 ns, 50 ns]
    tag: A
    source: Unused without direct links.

rack:
  trays:
    value: 1 tray
    tag: P
    source: One node.
  planes:
    value: 2 planes
    tag: D
    source: >-
      The four NVSwitches take 5, 4, 4 and 5 of each GPU's links, so each plane here is two of them.
  links_per_plane:
    value: 9 links
    tag: D
    source: 18 over 2 planes.
  links_per_nic:
    value: 1 link
    tag: P
    source: Every NVLink is alike.
  uplinks:
    value: 0 links
    tag: P
    source: One node.
  cable_latency:
    value: 25 ns
    range: [12.5 ns, 50 ns]
    tag: A
    source: SerDes, and a trace on the board.

pod:
  racks:
    value: 1 rack
    tag: P
    source: One node.
  spines:
    value: 1 switch
    range: [1 switch, 1 switch]
    tag: A
    source: One node, so unused.
  cable_latency:
    value: 300 ns
    range: [300 ns, 300 ns]
    tag: A
    source: One node, so unused.

switch:
  ports:
    value: 128 ports
    tag: D
    source: Two NVSwitches of 64.
  latency:
    value: 60 ns
    range: [30 ns, 800 ns]
    tag: A
    source: Through an NVSwitch.
  buffer:
    value: 512 KiB
    range: [512 KiB, 1024 KiB]
    tag: A
    source: Credits keep NVLink from losing packets; pauses do that here.
  pause:
    value: 256 KiB
    range: [192 KiB, 320 KiB]
    tag: A
    source: Half the buffer.
  mark:
    value: 160 KiB
    range: [80 KiB, 200 KiB]
    tag: A
    source: As on Maia; a collective's even traffic seldom reaches it.

energy:
  mac_bf16:
    value: 950 fJ
    range: [760 fJ, 1140 fJ]
    tag: A
    source: Scaled so that a large multiply draws about the rated power.
  mac_fp8:
    value: 450 fJ
    range: [360 fJ, 540 fJ]
    tag: A
    source: The same.
  mac_fp6:
    value: 450 fJ
    range: [360 fJ, 540 fJ]
    tag: A
    source: As FP8.
  mac_fp4:
    value: 450 fJ
    range: [360 fJ, 540 fJ]
    tag: A
    source: As FP8.
  vector_slot:
    value: 1.2 pJ
    range: [0.6 pJ, 1.8 pJ]
    tag: A
    source: As assumed for Maia 100, of a like process.
  instruction:
    value: 24 pJ
    range: [12 pJ, 36 pJ]
    tag: A
    source: The same.
  tile_sram:
    value: 0.1 pJ/B
    range: [0.05 pJ/B, 0.15 pJ/B]
    tag: A
    source: Low, since most operands come from registers.
  cluster_sram:
    value: 1.8 pJ/B
    range: [0.9 pJ/B, 2.7 pJ/B]
    tag: A
    source: As assumed for Maia 100.
  cluster_network:
    value: 1.8 pJ/B
    range: [0.9 pJ/B, 2.7 pJ/B]
    tag: A
    source: The same.
  global_network:
    value: 6 pJ/B
    range: [3 pJ/B, 9 pJ/B]
    tag: A
    source: The same.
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
    range: [4 pJ/bit, 12 pJ/bit]
    tag: A
    source: As reported for Maia 200.

power:
  rated:
    value: 700 W
    tag: P
    source: The data sheet.
  static:
    value: 120 W
    range: [72 W, 180 W]
    tag: A
    source: About what an idle GPU draws at full clock.
  nominal_clock:
    value: 1.83 GHz
    tag: D
    source: The clock behind the rates.
  voltage_floor:
    value: 50%
    range: [30%, 70%]
    tag: A
    source: Half the clock then needs three quarters of the voltage, as is typical.
