from stepmark.cli import main

main()
