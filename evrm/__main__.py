from evrm.cli import main

main()
