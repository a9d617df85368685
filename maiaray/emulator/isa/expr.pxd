# Constants and bounds stay Python's integers, since sums of unbounded values pass 64 bits.
cimport cython

cdef object _VARIABLE, _SUM
cdef frozenset _NO_VARIABLES
cdef Py_ssize_t _LEAST_ROOM

@cython.final
cdef class Expr:
    cdef readonly object op, low, high
    cdef readonly tuple args
    cdef readonly frozenset variables
    cdef Py_hash_t _fingerprint, _hash
    cdef tuple _identity
    cdef object __weakref__

@cython.final
cdef class _Interned:
    cdef dict _references
    cdef Py_ssize_t _room
    cdef object _lock

    cdef Expr find(self, tuple key)
    cdef Expr add(self, tuple key, Expr node)

cdef _Interned _interned

cpdef object integer(object value)
cpdef object low(object value)
cpdef object high(object value)
@cython.locals(found=frozenset, more=frozenset)
cpdef frozenset variables(object value)
cpdef object minimum(object a, object b)
cpdef object maximum(object a, object b)

cdef bint _is_whole(object value) except -1
cdef object _condition(object value)
@cython.locals(node=Expr)
cdef Py_hash_t _fingerprint(object value) except -1
cdef tuple _ordered(object a, object b)
@cython.locals(operand=Expr)
cpdef object _node(object op, tuple args, object least, object most)
@cython.locals(node=Expr)
cdef list _parts(object value)
@cython.locals(first=Py_ssize_t, at=Py_ssize_t, other=Py_ssize_t)
cdef list _merged(object a, object b, object by)
@cython.locals(at=Py_ssize_t, term=Expr)
cdef tuple _bounds(list parts)
cdef object _sum(list parts)
cdef object _combine(object a, object b, object by)
cdef bint _is_scaled(Expr value) except -1
cdef object _multiply(Expr a, object b)
@cython.locals(at=Py_ssize_t)
cdef list _exact_quotient(object a, object b)
cdef object _divide(object a, object b)
cdef object _modulo(object a, object b)
cdef object _less(object a, object b, object margin)
cdef object _equal(object a, object b)
@cython.locals(bit=object, change=object)
cdef object _flipped(Expr value, object mask)
