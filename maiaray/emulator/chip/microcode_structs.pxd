from libc.stdint cimport int32_t, uint8_t
from maiaray.emulator.sim.clock cimport i64

cdef enum:
    PASS, COMPUTE, MOVE, SEND, RECEIVE, LOAD

cdef enum:
    ASSIGN, ISSUE, LOOP, END, SKIP, STOP
    SUM, MULTIPLY, DIVIDE, MODULO, MINIMUM, MAXIMUM, LESS, EQUAL

ctypedef i64* Numbers

cdef struct Formula:
    i64 constant
    int32_t first, second

ctypedef Formula* Formulas

cdef struct MicroStepFields:
    int32_t code, target, target_index, source, source_index, jump
    i64 factor
    Formula a, b

ctypedef MicroStepFields* MicroStep

cdef struct FormulaSpan:
    int32_t first, count

cdef struct RowFields:
    int32_t index, queue
    uint8_t action, waits, signals, priority, meter
    uint8_t halts, reads_hbm, writes_hbm, drains, on_tensor_unit, control_only
    uint8_t[2] wait_contested, signal_remote
    int32_t loaded_register
    Formula valid, active, work, operation, local_bytes, effort, source_place, target_place
    Formula[2] wait_semaphore, wait_threshold, wait_decrement, signal_semaphore, signal_increment
    Formula peer, path
    FormulaSpan numbers, accesses, indexed

ctypedef RowFields* CodeRow

cdef extern from *:
    """
    #define value_of(words, formula) \\
        ((formula).constant + (words)[(formula).first] + (words)[(formula).second])
    """
    i64 value_of(Numbers words, Formula formula)
