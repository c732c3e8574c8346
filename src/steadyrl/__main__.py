from steadyrl.cli.main import main

main()
