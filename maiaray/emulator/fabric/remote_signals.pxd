from maiaray.emulator.chip.engines cimport Chip
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.fabric.recovery cimport Recovery
from maiaray.emulator.sim.clock cimport i64

cdef i64 _INCREMENT, _RECEIPT, _CONTROL_TIMER

cdef class Signals(Recovery):
    cdef readonly Chip chip
    cdef i64 startup_ps, signals_sent
    cdef public object listener
    cdef dict unconfirmed
    cdef set applied

    cdef bint can_lose(self, i64 peer) except -1
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef object repeat_signal(self, i64 number)
    cdef object take_signal(self, Packet packet)
    cdef object send_request(self, Packet packet, i64 number, i64 tries)
    cdef object send_receipt(self, Packet request, i64 number)
    cdef object _send_signal(self, i64 number, i64 peer, i64 semaphore, i64 amount, i64 tries)
