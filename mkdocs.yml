site_name: sexton
site_description: Run Python functions and shell commands in parallel, and leave nothing behind

# The site loads nothing from outside. So it has no web fonts, and no fence for Mermaid, whose
# script the theme would fetch.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: README.md
  - Tutorials:
      - tutorial/python.md
      - tutorial/commands.md
      - tutorial/grid.md
      - tutorial/cluster.md
      - tutorial/mpi.md
  - How-to guides:
      - how-to/map.md
      - how-to/inputs.md
      - how-to/resume.md
      - how-to/service.md
      - how-to/groups.md
      - how-to/watch.md
      - how-to/machines.md
      - how-to/allocation.md
      - how-to/checkpoints.md
      - how-to/remote.md
      - how-to/gpus.md
      - how-to/files.md
      - how-to/workers.md
      - how-to/pipelines.md
      - how-to/actors.md
      - how-to/debug.md
      - how-to/nested.md
      - how-to/joblib.md
      - how-to/housekeeping.md
      - how-to/switch.md
      - how-to/engine.md
      - how-to/upgrade.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/options.md
      - reference/groups.md
      - reference/python.md
      - reference/scripts.md
      - reference/workers.md
      - reference/pipelines.md
      - reference/actors.md
      - reference/joblib.md
      - reference/inputs.md
      - reference/run.md
      - reference/service.md
      - reference/resources.md
      - reference/files.md
      - reference/agents.md
      - reference/pilots.md
      - reference/schedulers.md
      - reference/ssh-and-ray.md
      - reference/node-environment.md
      - reference/mpi.md
      - reference/housekeeping.md
      - reference/monitoring.md
      - reference/json.md
      - reference/environment.md
      - reference/state-directory.md
      - reference/containment.md
      - reference/shortages.md
      - reference/limits.md
      - reference/glossary.md
  - Explanation:
      - promises.md
      - failures.md
      - scheduling.md
      - performance.md
      - architecture.md
      - testing.md

# The addresses of version 0.1.0, which link onwards.
not_in_nav: |
  /agents.md
  /files.md
  /housekeeping.md
  /inputs.md
  /joblib.md
  /journal.md
  /moving-over.md
  /pilots.md
  /python.md
  /resources.md
  /run.md
  /scripts.md
  /service.md
  /slurm.md
  /top.md
  /web.md
  /workers.md
