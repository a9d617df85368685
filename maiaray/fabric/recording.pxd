from maiaray.fabric.flows cimport Flow
from maiaray.fabric.transfers cimport Transfer
from maiaray.sim.clock cimport i64
from maiaray.trace.records cimport Recorder, Words

cpdef object record_message(Recorder recorder, i64 rank, Transfer send, i64 channels, i64 end_ps)
cpdef object record_flow(Words words, i64 rank, Flow flow, i64 now_ps)
