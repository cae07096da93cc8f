"""Runs what the compiler made.

connection  a session, and the programs loaded into it
randomness  the buffers behind tinygrad's random numbers
capture     a TinyJit capture as plain data
graph       its replay from stored batches
device      memory and single calls
"""
