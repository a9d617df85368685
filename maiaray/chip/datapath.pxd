cimport cython
from maiaray.chip.registers cimport Registers
from maiaray.chip.windows cimport Content, Window
from maiaray.sim.clock cimport i64

@cython.final
cdef class Recipe:
    cdef i64 reads
    cdef list buffers, axes, dtypes
    cdef bint receives
    cdef object execute

@cython.final
cdef class Running:
    cdef Recipe recipe
    cdef list[Window] windows
    cdef list arguments
    cdef readonly bytearray message

@cython.final
cdef class Datapath:
    cdef readonly object memory
    cdef bint _values
    cdef object _program
    cdef list _recipes
    cdef dict _contents

    @cython.locals(recipe=Recipe, running=Running, window=Window, at=i64, _=i64)
    cdef Running bind(self, i64 index, list references, Registers registers)
    cdef object start(self, Running running)
    @cython.locals(recipe=Recipe, windows=list[Window], window=Window)
    cdef i64 finish(self, Running running) except? -1
    cdef Recipe _recipe(self, i64 index)
    @cython.locals(content=Content)
    cdef Content _content(self, i64 buffer, i64 unit)
