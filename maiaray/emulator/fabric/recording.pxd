from maiaray.emulator.fabric.flows cimport Flow
from maiaray.emulator.fabric.transfers cimport NicTransfer
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.trace.digest cimport chip_weight
from maiaray.emulator.trace.records cimport Recorder, WordBuffer

cpdef object record_message(Recorder recorder, i64 rank, NicTransfer send, i64 channels, i64 end_ps)
cpdef object record_flow(WordBuffer words, i64 rank, Flow flow, i64 now_ps)
