from redcube.cli import main

main()
