"""These modules turn a program, or tinygrad's UOps, into the text that goes on the wire.

coalesce  joins loads and stores into vectors, as one of tinygrad's passes
uops      turns tinygrad's linearized UOps into a program
text      writes a program as text, which no other module does
program   hands tinygrad a program that a schedule built whole
"""
