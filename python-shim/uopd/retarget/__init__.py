"""`python -m uopd.retarget` schedules a saved model again, for the device at hand.

reading     the steps that a batch file was made from, on buffers that hold nothing
command     compiles those, and has the library save them with the old weights and state
"""
