cimport cython
cimport maiaray.emulator.chip.microcode_structs as ops
from maiaray.emulator.chip.microcode cimport Microcode
from maiaray.emulator.chip.microcode_structs cimport CodeRow
from maiaray.emulator.chip.packed_microcode cimport PackedMicrocode
from maiaray.emulator.isa.expr cimport Expr, high, minimum

cdef dict _ACTIONS

@cython.final
cdef class ProgramDecoder:
    cdef object _program, _system, _first_semaphores
    cdef bint _values, _recorded
    cdef readonly list queues
    cdef readonly dict timing
    cdef readonly set binding
    cdef dict _written, _sole_waiter, _numbers
    cdef list _own_units, _timed

    @cython.locals(code=Microcode, packed=PackedMicrocode, rows=Py_ssize_t)
    cpdef PackedMicrocode microcode(self, level)
    cdef object _timing(self, value)
    @cython.locals(at=Py_ssize_t)
    cdef object _conditions(self, Microcode code, CodeRow row, instruction)
    @cython.locals(active=object)
    cdef object _work(self, Microcode code, CodeRow row, instruction)
    cdef object _ends(self, Microcode code, CodeRow row, instruction)
    @cython.locals(accumulates=object)
    cdef object _accesses(self, Microcode code, CodeRow row, instruction)
    @cython.locals(key=tuple)
    cdef object _semaphore(self, condition)
    cdef bint _is_local(self, condition, queue) except -1

cdef bint _is_message(CodeRow row) noexcept
