from uopd.onnx.command import main

main()
