# A batch file on a Ray cluster of its own. It needs the Secret `warmfleet`, and the claim
# `warmfleet-data` with the file on it; see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: warmfleet-batch
spec:
  entrypoint: >-
    warmfleet batch /data/requests.jsonl /data/answers.jsonl
    --model HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --workers 2 --placement-timeout 1800
  backoffLimit: 2  # A retry gets a new cluster, and resumes from the answers on the volume.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: warmfleet
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          enableServiceLinks: false  # A Service's WARMFLEET_* variables could pass for options.
          securityContext:
            fsGroup: 1000  # lets the image's user write to the volume
          containers:
            - name: head
              image: warmfleet:0.1.0-cuda
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: warmfleet, key: hf_token, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts:  # The entry point runs here, and no other pod touches the files.
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: warmfleet-data}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: warmfleet:0.1.0-cuda
                env:
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: warmfleet, key: hf_token, optional: true}
                resources:
                  requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
