from fedjax_lib.experiment.cli import main

main()
