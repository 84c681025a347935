"""The intermediate representation: a function of tensors as data.

`tracer` calls a function and records its operations, and `program` holds them as typed
instructions, which `interpret` runs again and `differentiate` extends with their gradients.
`effects` checks that one traced call can stand for every call.
"""
