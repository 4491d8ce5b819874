from biacnet_jax.cli import main

raise SystemExit(main())
