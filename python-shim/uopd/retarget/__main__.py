from uopd.retarget.command import main

main()
