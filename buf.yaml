version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # proto/ is flat, so that its stubs land in the one package warmfleet.proto.
    - DIRECTORY_SAME_PACKAGE
    - PACKAGE_DIRECTORY_MATCH
  ignore_only:
    # The public services are named Inference and Admin.
    SERVICE_SUFFIX:
      - proto/warmfleet.proto
breaking:
  use:
    - FILE
  ignore:
    - proto/internal.proto
    - proto/advice.proto
