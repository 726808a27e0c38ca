from qkvbench.cli import main

main()
