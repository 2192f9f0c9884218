site_name: posenc
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/add_explorer.py]
nav:
  - index.md
  - why-positions.md
  - Explorer: explorer.html
  - migration.md
  - wiring.md
  - choosing.md
  - Schemes: [schemes.md, additive.md, rotary.md, biases.md, content.md, grids.md]
  - writing-a-scheme.md
  - Commands: [commands.md, compare.md, pretrained.md, models.md, engines.md]
  - guarantees.md
  - training-stacks.md
  - performance.md
  - gpu.md
  - architecture.md
  - reference.md
markdown_extensions: [tables, fenced_code, "l2m4m:LaTeX2MathMLExtension"]  # formulas as MathML, with no script
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 2
            docstring_options: { warn_missing_types: false }
