from maiaray.emulator.fabric.flows cimport Flow
from maiaray.emulator.fabric.transfers cimport Transfer
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.trace.records cimport Recorder, Words

cpdef object record_message(Recorder recorder, i64 rank, Transfer send, i64 channels, i64 end_ps)
cpdef object record_flow(Words words, i64 rank, Flow flow, i64 now_ps)
