from bisweep.orchestrator.cli.parser import program

program()
