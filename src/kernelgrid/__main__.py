from kernelgrid.starter.command import main

main()
