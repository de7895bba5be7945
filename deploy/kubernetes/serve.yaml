# A serving fleet on KubeRay. It needs the Secret `warmfleet`; see docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmfleet
data:  # Any option of `warmfleet serve`. A fleet and a gateway read them when they start.
  WARMFLEET_NAME: default
  WARMFLEET_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  WARMFLEET_DEVICE: cuda
  WARMFLEET_MIN_WORKERS: "2"
  WARMFLEET_MAX_WORKERS: "16"
  WARMFLEET_TENSOR_PARALLEL_SIZE: "1"
  WARMFLEET_PLACEMENT_TIMEOUT: "1800"  # GPU nodes may have to start and pull the image.
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: warmfleet
  annotations:
    # Once the head has ended, KubeRay would wait 300 s for a job that cleans Redis. Deleting this
    # file deletes Redis and the ConfigMap too, so that job could never succeed.
    ray.io/gcs-ft-deletion-timeout: "1"
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
    secretName: warmfleet
  enableInTreeAutoscaling: true  # adds a pod for each worker that waits, and removes empty pods
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60
  gcsFaultToleranceOptions:
    redisAddress: warmfleet-redis:6379
    redisPassword:
      valueFrom:
        secretKeyRef: {name: warmfleet, key: redis_password}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
    template:
      metadata:
        annotations:
          ray.io/overwrite-container-cmd: "true"
      spec:
        enableServiceLinks: false  # A Service's WARMFLEET_* variables could pass for options.
        terminationGracePeriodSeconds: 60
        containers:
          - name: head
            image: warmfleet:0.1.0-cuda
            # The first head starts the fleet. A later one finds it there, and only adds a gateway.
            # Either gateway stays on loopback, for `kubectl exec`.
            command: [/bin/bash, -ec]
            args:
              - |
                ulimit -n 65536
                while sleep 5; do
                  warmfleet serve --detach --ray-address auto && break
                  warmfleet gateway --ray-address auto && break
                done &
                eval "exec $KUBERAY_GEN_RAY_START_CMD"
            envFrom:
              - configMapRef: {name: warmfleet}
            env:
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: warmfleet, key: hf_token, optional: true}
            lifecycle:
              preStop:  # Keeps serving while a gateway drains.
                exec:
                  command: [python, -m, warmfleet.cli.await_drain]
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2  # Each pod has WARMFLEET_TENSOR_PARALLEL_SIZE GPUs.
      minReplicas: 2  # WARMFLEET_MIN_WORKERS
      maxReplicas: 16  # WARMFLEET_MAX_WORKERS
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          terminationGracePeriodSeconds: 60
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: warmfleet:0.1.0-cuda
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: warmfleet, key: hf_token, optional: true}
              lifecycle:
                preStop:  # Keeps serving while a gateway drains.
                  exec:
                    command: [python, -m, warmfleet.cli.await_drain]
              resources:  # Add --host-cache-gb to the memory.
                requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: cache, mountPath: /home/warmfleet/.cache}
          volumes:
            - name: cache  # With a shared volume, the model is downloaded once.
              emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmfleet-gateway
spec:
  replicas: 2
  progressDeadlineSeconds: 3900  # longer than the start-up probe
  selector:
    matchLabels:
      app.kubernetes.io/name: warmfleet
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: warmfleet
        app.kubernetes.io/component: gateway
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # longer than the pause and --drain-timeout together
      containers:
        - name: gateway
          image: warmfleet:0.1.0-cuda
          # A gateway runs on a Ray node. While there is no fleet it exits, and is started again.
          command: [/bin/bash, -ec]
          args:
            - |
              ulimit -n 65536
              ray start --address=warmfleet-head-svc:6379 --num-cpus=0 --num-gpus=0 \
                --object-store-memory=100000000
              exec warmfleet gateway --ray-address auto --host 0.0.0.0
          envFrom:
            - configMapRef: {name: warmfleet}
          env:
            - name: RAY_gcs_rpc_server_reconnect_timeout_s  # to wait for a new head, as workers do
              value: "600"
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: warmfleet, key: auth_token}
            - name: WARMFLEET_API_KEY
              valueFrom:
                secretKeyRef: {name: warmfleet, key: api_key}
            - name: WARMFLEET_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: warmfleet, key: admin_key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: warmfleet, key: hf_token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:  # An hour: the ports open only when a worker has loaded the model.
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # The Service stops sending requests here before draining refuses them.
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: warmfleet
spec:
  selector:
    app.kubernetes.io/name: warmfleet
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# Names every gateway pod, for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: warmfleet-gateways
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A gateway with no worker has the most to tell.
  selector:
    app.kubernetes.io/name: warmfleet
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# What Ray's head knows, so that a new head can go on from it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: warmfleet-redis
spec:
  serviceName: warmfleet-redis
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Delete  # The volume holds users' prompts, and is of no use to another RayCluster.
  selector:
    matchLabels:
      app.kubernetes.io/name: warmfleet
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: warmfleet
        app.kubernetes.io/component: redis
    spec:
      terminationGracePeriodSeconds: 75  # longer than the head's
      containers:
        - name: redis
          image: redis:7.4
          args: [--requirepass, $(REDIS_PASSWORD), --appendonly, "yes", --appendfsync, always]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: warmfleet, key: redis_password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          lifecycle:
            preStop:  # The head ends without Redis, so wait until this hook is the only client.
              exec:
                command:
                  - /bin/sh
                  - -c
                  - |
                    export REDISCLI_AUTH="$REDIS_PASSWORD"
                    while [ "$(redis-cli client list | wc -l)" -gt 1 ]; do sleep 1; done
          resources:  # for --lora-memory-gb of adapters, and about 1 GiB of responses and pins
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 24Gi}  # The log grows to twice the data, and is rewritten beside itself.
---
apiVersion: v1
kind: Service
metadata:
  name: warmfleet-redis
spec:
  selector:
    app.kubernetes.io/name: warmfleet
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
