# Copy into .gitlab-ci.yml, and keep the job that fits your runners.
.speed:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  script:
    - pip install -r requirements.txt  # which lists trainsweep, by its git URL
    # A merged results pipeline checks out a merge into the target's commit. Other pipelines check
    # out the branch itself, and leave the first variable empty.
    - BASE="${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}"
    - >
      trainsweep gate --against "$BASE" speed.toml --device "$DEVICE"
      --junit speed/junit.xml --out speed
  artifacts:
    when: always
    paths: [speed]
    reports:
      junit: speed/junit.xml

speed-gpu:
  extends: .speed
  tags: [gpu]
  variables:
    DEVICE: cuda  # so that a lost GPU is an error

speed-cpu:
  extends: .speed
  variables:
    DEVICE: cpu
