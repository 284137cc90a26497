from tpuprof_hooks.cli import main

raise SystemExit(main())
