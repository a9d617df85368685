cimport cython
from maiaray.emulator.chip.backlog cimport Backlog
from maiaray.emulator.chip.rows cimport value_of
from maiaray.emulator.chip.running cimport Running
from maiaray.emulator.chip.state cimport Processor, QueueEntry
from maiaray.emulator.chip.windows cimport Content, Window
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Recipe:
    cdef i64 reads, touches, first_buffer
    cdef list buffers, axes, formats, dtypes, item_bytes
    cdef bint receives, loads_int32
    cdef object execute

@cython.final
cdef class Datapath:
    cdef readonly object memory, probes
    cdef readonly bint values
    cdef bint _stops_at_nan
    cdef tuple _seed
    cdef object _program
    cdef list _recipes
    cdef dict _contents
    cdef list[Backlog] _backlogs
    cdef Content _last
    cdef i64 _last_key

    cdef int hold(self, QueueEntry slot, Processor processor) except -1
    @cython.locals(recipe=Recipe, value=i64, last=i64)
    cdef bint load(self, QueueEntry slot, Processor processor) except -1
    @cython.locals(recipe=Recipe, running=Running, window=Window, at=i64, _=i64)
    cdef Running start(self, QueueEntry slot)
    @cython.locals(recipe=Recipe, windows=list[Window], loaded=i64)
    cdef i64 finish(self, Running running, i64 now_ps) except? -1
    cdef Recipe _recipe(self, i64 row)
    @cython.locals(content=Content, key=i64)
    cdef Content _content(self, i64 buffer, i64 unit)
