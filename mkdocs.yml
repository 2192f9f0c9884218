site_name: posenc
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/add_explorer.py]
nav:
  - index.md
  - Learn: [why-positions.md, Explorer: explorer.html]
  - Build a model: [wiring.md, schemes.md, additive.md, rotary.md, biases.md, grids.md, writing-a-scheme.md]
  - Work on a model: [migration.md, pretrained.md]
  - Look up: [commands.md, guarantees.md, performance.md, reference.md]
  - architecture.md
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
