"""From a program, or from tinygrad's UOps, to the wire.

coalesce  wide loads and stores, among tinygrad's passes
uops      tinygrad's linearized UOps as a program
text      a program as text, which nothing else here writes
"""
