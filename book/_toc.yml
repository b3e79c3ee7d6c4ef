format: jb-book
root: index
parts:
  - caption: Start here
    chapters:
      - file: primer

  - caption: Published claims
    chapters:
      - file: chapters/pairs
        sections:
          - file: labs/pairs
          - file: solutions/pairs
      - file: chapters/toys
        sections:
          - file: labs/toys
          - file: solutions/toys
      - file: chapters/layers
        sections:
          - file: labs/layers
          - file: solutions/layers
      - file: chapters/irreducible
        sections:
          - file: labs/irreducible
          - file: solutions/irreducible
      - file: chapters/cures
        sections:
          - file: labs/cures
          - file: solutions/cures
      - file: chapters/discrepancy
        sections:
          - file: labs/discrepancy
          - file: solutions/discrepancy
      - file: chapters/ranks
        sections:
          - file: labs/ranks
          - file: solutions/ranks

  - caption: From a score to a decision
    chapters:
      - file: chapters/fusion
        sections:
          - file: labs/fusion
          - file: solutions/fusion
      - file: chapters/safety
        sections:
          - file: labs/safety
          - file: solutions/safety
      - file: chapters/boundary
        sections:
          - file: labs/boundary
          - file: solutions/boundary
      - file: chapters/addition
        sections:
          - file: labs/addition
          - file: solutions/addition

  - caption: Into use
    chapters:
      - file: chapters/your_data
        sections:
          - file: labs/your_data
          - file: solutions/your_data
      - file: chapters/foundation
        sections:
          - file: labs/foundation
          - file: solutions/foundation
      - file: chapters/speed
        sections:
          - file: labs/speed
          - file: solutions/speed
      - file: chapters/leaderboard
        sections:
          - file: labs/leaderboard
          - file: solutions/leaderboard
      - file: chapters/screening
        sections:
          - file: labs/screening
          - file: solutions/screening

  - caption: Explore and teach
    chapters:
      - file: claims
      - file: explorer
      - file: teachers

  - caption: Recipes
    chapters:
      - file: recipes/my_detector
      - file: recipes/paper_table
      - file: recipes/my_loss
      - file: recipes/my_model
      - file: recipes/any_model
      - file: recipes/clip
      - file: recipes/embeddings
      - file: recipes/compare
      - file: recipes/scores

  - caption: Manual
    chapters:
      - file: manual/guard
      - file: manual/rerun
      - file: manual/data
      - file: manual/protocol
      - file: manual/models
      - file: manual/model_parameter
      - file: manual/detectors
      - file: manual/tables
      - file: manual/cluster
      - file: manual/api

  - caption: Reference
    chapters:
      - file: paper_cost
      - file: glossary
      - file: bibliography
