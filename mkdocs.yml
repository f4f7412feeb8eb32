site_name: Muster
site_description: An experiment runner for TensorFlow.
use_directory_urls: false
watch: [conf, examples, models, muster, optimizers, tasks]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/classification.md
      - tutorials/detection.md
      - tutorials/comparison.md
      - tutorials/pipeline.md
  - Guides:
      - guides/model_garden.md
      - guides/configuration.md
      - guides/data.md
      - guides/splits.md
      - guides/training.md
      - guides/pretrained.md
      - guides/losses.md
      - guides/transforms.md
      - guides/callbacks.md
      - guides/checkpoints.md
      - guides/cloud_storage.md
      - guides/sweeps.md
      - guides/runs.md
      - guides/compare.md
      - guides/lineage.md
      - guides/analysis.md
      - guides/predict.md
      - guides/export.md
  - Extending:
      - guides/extending/projects.md
      - guides/extending.md
      - guides/extending/parts.md
      - guides/extending/keras3.md
      - guides/learner.md
  - Hardware and speed:
      - guides/devices.md
      - guides/hardware/gpu.md
      - guides/hardware/multi_node.md
      - guides/hardware/tpu_vm.md
      - guides/hardware/tpu_pod.md
      - guides/input.md
      - guides/tf_data.md
      - guides/speed.md
  - Tasks:
      - guides/tasks/classification.md
      - guides/tasks/detection.md
      - guides/tasks/semantic.md
      - guides/tasks/segmentation.md
      - guides/tasks/video.md
      - guides/tasks/keypoint_action.md
      - guides/tasks/text.md
      - guides/tasks/tables.md
      - guides/tasks/supervised.md
      - guides/tasks/multitask.md
      - guides/tasks/nas.md
      - guides/tasks/reinforcement.md
  - Reference:
      - reference/settings.md
      - reference/recipes.md
      - reference/commands.md
      - reference/api.md
      - reference/data_formats.md
      - reference/run_folder.md
      - reference/environment.md
  - results.md
  - architecture.md

theme:
  name: material
  font: false # Web fonts would come from an outside host.
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
extra_javascript: [assets/diagrams.js]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences:
      # With the class `mermaid`, the theme would load Mermaid from a CDN without asking.
      custom_fences: [{name: mermaid, class: diagram}]

plugins:
  - search:
      # Split at punctuation too, so that "SyncBN" finds "(SyncBN)" and "patience" finds "trainer.patience".
      separator: '[\s\-_,:;=\[\]()"/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # Read the source, and never import it.
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warnings: false
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
