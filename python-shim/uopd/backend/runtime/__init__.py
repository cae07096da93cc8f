"""Runs what the compiler made.

connection  a session, and the programs loaded into it
capture     a TinyJit capture as plain data
graph       its replay from stored batches
device      memory and single calls
"""
