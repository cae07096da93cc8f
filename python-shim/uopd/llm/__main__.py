from uopd.llm.command import main

main()
