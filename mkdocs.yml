site_name: skyscat
use_directory_urls: false  # so that the site can be read from its folder, without a server
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
hooks: [scripts/site_pages.py]  # the front page, the two references, and the order of the pages
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_", "!^set_.*_request$"]
markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}
validation:
  anchors: warn
  omitted_files: warn
